package frameworktest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// A row is one behaviour that every stack must have.
type row struct {
	name    string
	opts    idemhttp.Options
	setUp   func(*service)   // before the server starts
	handler func(call) error // by default, service.numbered
	check   func(s *service)
}

func TestEveryStack(t *testing.T) {
	for _, r := range table {
		for _, stack := range stacks {
			t.Run(r.name+"/"+stack.name, func(t *testing.T) {
				t.Parallel()
				s := newService(t)
				s.guards[0], s.handler = r.opts, r.handler
				if r.handler == nil {
					s.handler = s.numbered
				}
				if r.setUp != nil {
					r.setUp(s)
				}
				s.url = stack.serve(s)
				r.check(s)
			})
		}
	}
}

func once(status int) func(*service) {
	return func(s *service) { s.wantOnce(request{}, status) }
}

func unknown(status int) func(*service) {
	return func(s *service) { s.wantUnknown(status) }
}

func onceWithBody(body string) func(*service) {
	return func(s *service) { assert.Equal(s, body, s.wantOnce(request{}, http.StatusOK).body) }
}

func released(status int) func(*service) {
	return func(s *service) {
		assert.Equal(s, status, s.do(request{}).status)
		assert.Equal(s, status, s.do(request{}).status)
		s.wantRuns(2)
	}
}

func tooLongToStore(s *service) {
	first := s.do(request{})
	assert.Equal(s, http.StatusOK, first.status)
	assert.True(s, first.body == long, "the first caller gets all of it")
	assert.Equal(s, "false", first.header.Get(idemhttp.HeaderStored))
	s.wantProblem(request{}, idemhttp.CodeResultUnavailable)
}

func replaysAndRefuses(s *service) {
	s.wantOnce(request{}, http.StatusCreated)
	s.wantProblem(request{body: `{"amount":2}`}, idemhttp.CodeKeyReused)
	s.wantProblem(request{target: "/v1/loans/2"}, idemhttp.CodeKeyReused)
	s.wantProblem(request{target: "/v1/loans/1?amount=2"}, idemhttp.CodeKeyReused)
}

func echoBody(c call) error { return c.send(http.StatusCreated, string(c.body())) }

func keyInBody(_ *http.Request, body []byte) (string, error) {
	key, _, _ := strings.Cut(string(body), ":")
	return strings.TrimPrefix(key, "{}"), nil
}

// long spans many reads, and differs from any rearrangement of itself.
var long = func() string {
	var text strings.Builder
	for i := range 30_000 {
		fmt.Fprintln(&text, i)
	}
	return text.String()
}()

// formOf returns a request with a multipart form of names and values, under a new boundary.
func formOf(fields ...string) request {
	var body strings.Builder
	form := multipart.NewWriter(&body)
	for i := 0; i < len(fields); i += 2 {
		_ = form.WriteField(fields[i], fields[i+1])
	}
	_, _ = io.WriteString(must(form.CreateFormFile("contract", "contract.txt")), "signed")
	_ = form.Close()
	return request{body: body.String(), header: http.Header{"Content-Type": {form.FormDataContentType()}}}
}

func sendsFile(s *service) {
	path := filepath.Join(s.TempDir(), "receipt.txt")
	require.NoError(s, os.WriteFile(path, []byte(long), 0o600))
	s.handler = func(c call) error { return c.file(path) }
}

var table = []row{
	// Mounts.
	{name: "on the router", check: replaysAndRefuses},
	{name: "on a group", setUp: func(s *service) { s.mount = onGroup }, check: replaysAndRefuses},
	{name: "on one route", setUp: func(s *service) { s.mount = onRoute }, check: replaysAndRefuses},
	{name: "an unknown route stays 404", check: func(s *service) {
		for range 2 {
			assert.Equal(s, http.StatusNotFound, s.do(request{target: "/nowhere"}).status)
		}
	}},
	{name: "nested with one key", setUp: func(s *service) { s.guards = make([]idemhttp.Options, 2) }, check: replaysAndRefuses},
	{
		name:    "nested with one key and an error",
		setUp:   func(s *service) { s.guards = make([]idemhttp.Options, 2) },
		handler: func(c call) error { return c.fail(http.StatusPaymentRequired) },
		check:   once(http.StatusPaymentRequired),
	},
	{
		name:    "nested with two keys",
		setUp:   func(s *service) { s.guards = append(s.guards, idemhttp.Options{Key: keyInBody}) },
		handler: func(c call) error { return c.fail(http.StatusPaymentRequired) },
		check: func(s *service) {
			first := s.wantOnce(request{body: "order-1:"}, http.StatusPaymentRequired)
			assert.Equal(s, 1, strings.Count(strings.ToLower(first.body), "refused")+strings.Count(first.body, "Payment Required"))
			s.wantReplayOf(first, s.do(request{key: "other", body: "order-1:"}))
			s.wantRuns(1)
		},
	},

	// Keys and scopes.
	{name: "no key or no guarded method", handler: echoBody, check: func(s *service) {
		for _, r := range []request{{keyless: true}, {keyless: true}, {method: http.MethodPut}, {method: http.MethodPut}} {
			assert.Equal(s, "{}", s.do(r).body)
		}
		s.wantRuns(4)
	}},
	{name: "a key is required", opts: idemhttp.Options{RequireKey: true}, check: func(s *service) {
		s.wantProblem(request{keyless: true}, idemhttp.CodeKeyMissing)
	}},
	{name: "malformed keys", check: func(s *service) {
		s.wantProblem(request{key: "a,b"}, idemhttp.CodeKeyInvalid)
		s.wantProblem(request{header: http.Header{idemhttp.HeaderKey: {"a", "b"}}}, idemhttp.CodeKeyInvalid)
	}},
	{name: "other spellings of the header", check: func(s *service) {
		s.wantOnce(request{keyless: true, header: http.Header{"idempotency-key": {"a"}}}, http.StatusCreated)
		s.wantOnce(request{keyless: true, header: http.Header{"X-Idempotency-Key": {"b"}}}, http.StatusCreated)
	}},
	{name: "a key in the body", opts: idemhttp.Options{Key: keyInBody}, handler: echoBody, check: func(s *service) {
		assert.Equal(s, "event-1:paid", s.wantOnce(request{keyless: true, body: "event-1:paid"}, http.StatusCreated).body)
		assert.Equal(s, "{}", s.do(request{keyless: true}).body, "a request without one passes through")
	}},
	{name: "scopes", check: func(s *service) {
		s.wantOnce(request{}, http.StatusCreated)
		s.wantOnce(request{header: http.Header{headerMerchant: {"merchant-43"}}}, http.StatusCreated)
		s.wantProblem(request{header: http.Header{headerMerchant: {""}}}, idemhttp.CodeScopeMissing)
	}},
	{name: "lookups", check: func(s *service) {
		s.do(request{})
		lookup := request{method: http.MethodGet, target: "/requests?key=k", keyless: true}
		assert.Contains(s, s.do(lookup).body, `"state":"completed"`)
		lookup.header = http.Header{headerMerchant: {"merchant-43"}}
		s.wantProblem(lookup, idemhttp.CodeNotFound)
	}},
	{name: "the store is down", check: func(s *service) {
		require.NoError(s, s.store.Close())
		s.wantProblem(request{}, idemhttp.CodeStoreUnavailable)
	}},

	// Requests.
	{name: "long and chunked bodies", handler: echoBody, check: func(s *service) {
		first := s.wantOnce(request{body: long, chunked: true}, http.StatusCreated)
		assert.True(s, first.body == long)
		s.wantReplayOf(first, s.do(request{body: long}))
		s.wantProblem(request{body: long + "."}, idemhttp.CodeKeyReused)
	}},
	{name: "a body over the limit", opts: idemhttp.Options{MaxBodyBytes: 8}, check: func(s *service) {
		s.wantProblem(request{body: "123456789"}, idemhttp.CodeBodyTooLarge)
		s.wantProblem(request{body: "123456789", chunked: true}, idemhttp.CodeBodyTooLarge)
		s.wantOnce(request{}, http.StatusCreated)
	}},
	{name: "a multipart form whose order counts", check: func(s *service) {
		fields := []string{"l[0].id", "1", "l[0].n", "2", "l[0].note", "3"}
		first := s.do(formOf(fields...))
		for range 20 {
			s.wantReplayOf(first, s.do(formOf(fields...)))
		}
		s.wantProblem(formOf("l[0].id", "1", "l[0].n", "5", "l[0].note", "3"), idemhttp.CodeKeyReused)
	}},
	{name: "ignored fields", opts: idemhttp.Options{IgnoreFields: []string{"sent_at"}}, check: func(s *service) {
		first := s.do(request{target: "/v1/loans/1?sent_at=1", body: `{"sent_at":1,"amount":9007199254740993}`})
		s.wantReplayOf(first, s.do(request{target: "/v1/loans/1?sent_at=2", body: `{"amount":9007199254740993,"sent_at":2}`}))
		s.wantProblem(request{body: `{"sent_at":1,"amount":9007199254740992}`}, idemhttp.CodeKeyReused)
		form, retry := formOf("sent_at", "1", "amount", "9"), formOf("amount", "9", "sent_at", "2")
		form.key, retry.key = "form", "form"
		s.wantReplayOf(s.do(form), s.do(retry))
	}},

	// Responses and outcomes.
	{name: "silence", handler: func(call) error { return nil }, check: onceWithBody("")},
	{name: "a status alone", handler: func(c call) error { return c.status(http.StatusAccepted) }, check: once(http.StatusAccepted)},
	{name: "no content", handler: func(c call) error { return c.status(http.StatusNoContent) }, check: once(http.StatusNoContent)},
	{name: "a 502 alone", handler: func(c call) error { return c.status(http.StatusBadGateway) }, check: unknown(http.StatusBadGateway)},
	{name: "an error that is final", handler: func(c call) error { return c.fail(http.StatusPaymentRequired) }, check: func(s *service) {
		assert.Equal(s, s.do(request{keyless: true}).body, s.wantOnce(request{}, http.StatusPaymentRequired).body)
		assert.Equal(s, idem.StateFailed, s.record("k").State)
	}},
	{name: "an error that frees the key", handler: func(c call) error { return c.fail(http.StatusTooManyRequests) }, check: released(http.StatusTooManyRequests)},
	{name: "an error that proves nothing", handler: func(c call) error { return c.fail(http.StatusBadGateway) }, check: unknown(http.StatusBadGateway)},
	{name: "a 429 after a checkpoint", check: unknown(http.StatusTooManyRequests), handler: func(c call) error {
		_ = idemhttp.AttemptFrom(c.ctx).Checkpoint(c.ctx, []byte("charging"))
		return c.fail(http.StatusTooManyRequests)
	}},
	{name: "a 429 after a call with the framework's own context", check: unknown(http.StatusTooManyRequests), setUp: func(s *service) {
		bank := listen(s, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		s.handler = func(c call) error {
			assert.NotNil(s, idemhttp.AttemptFrom(c.own))
			charge := must(http.NewRequestWithContext(c.own, http.MethodPost, bank, nil))
			if resp, err := (&idemhttp.Transport{Base: s.transport}).RoundTrip(charge); assert.NoError(s, err) {
				assert.NoError(s, resp.Body.Close())
			}
			return c.fail(http.StatusTooManyRequests)
		}
	}},
	{name: "a stated outcome", check: released(http.StatusServiceUnavailable), handler: func(c call) error {
		idemhttp.AttemptFrom(c.ctx).SetOutcome(idem.Release)
		return c.fail(http.StatusServiceUnavailable)
	}},
	{name: "a panic", handler: func(call) error { panic("boom") }, check: unknown(http.StatusInternalServerError)},
	{name: "a panic after a response", check: unknown(http.StatusInternalServerError), handler: func(c call) error {
		_ = c.send(http.StatusCreated, "half")
		panic("boom")
	}},
	{name: "silence after the time has run out", opts: idemhttp.Options{MaxRunTime: time.Millisecond},
		handler: func(c call) error {
			c.setHeader("Location", "/loans/1")
			<-c.ctx.Done()
			return nil
		},
		check: func(s *service) { assert.Empty(s, s.wantUnknown(http.StatusConflict).header["Location"]) },
	},
	{name: "a hijack", handler: func(c call) error { return c.hijack() }, check: func(s *service) {
		assert.Equal(s, "raw", s.wantUnknown(http.StatusOK).body)
	}},
	{name: "a stream", handler: func(c call) error { return c.stream(strings.NewReader(long)) }, check: onceWithBody(long)},
	{name: "a file", setUp: sendsFile, check: onceWithBody(long)},
	{name: "a stream that breaks off",
		handler: func(c call) error {
			return c.stream(io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF)))
		},
		check: func(s *service) {
			if first, err := s.try(request{}); err == nil { // Echo drops the connection
				assert.Equal(s, http.StatusInternalServerError, first.status)
			}
			s.wantProblem(request{}, idemhttp.CodeOutcomeUnknown)
		},
	},
	{name: "a body too long to store", opts: idemhttp.Options{MaxResponseBytes: 50_000}, check: tooLongToStore,
		handler: func(c call) error { return c.send(http.StatusOK, long) }},
	{name: "a stream too long to store", opts: idemhttp.Options{MaxResponseBytes: 50_000}, check: tooLongToStore,
		handler: func(c call) error { return c.stream(iotest.HalfReader(strings.NewReader(long))) }},
	{name: "a file too long to store", opts: idemhttp.Options{MaxResponseBytes: 50_000}, setUp: sendsFile, check: tooLongToStore},
	{name: "headers",
		handler: func(c call) error {
			c.setHeader("Location", "/loans/1")
			c.setHeader("Set-Cookie", "session=1")
			c.addHeader("Link", "<a>")
			c.addHeader("Link", "<b>")
			c.addHeader(echoed, "handler")
			return c.send(http.StatusCreated, "loan")
		},
		check: func(s *service) {
			first, retry := s.do(request{header: http.Header{"X-Request-Id": {"r1"}}}), s.do(request{header: http.Header{"X-Request-Id": {"r2"}}})
			for i, resp := range []response{first, retry} {
				assert.Equal(s, []string{"/loans/1"}, resp.header["Location"])
				assert.Equal(s, []string{"<a>", "<b>"}, resp.header["Link"])
				assert.Equal(s, []string{fmt.Sprint(i + 1), "handler"}, resp.header[echoed], "outer middleware's are set afresh")
				assert.Equal(s, []string{fmt.Sprint("r", i+1)}, resp.header["X-Request-Id"])
			}
			assert.Equal(s, []string{"session=1"}, first.header["Set-Cookie"])
			assert.Empty(s, retry.header["Set-Cookie"])
			assert.Equal(s, "r1", retry.header.Get(idemhttp.HeaderOriginalRequestID))
			assert.Equal(s, []string{"3"}, s.do(request{body: "[]"}).header[echoed], "also on a refusal")
		},
	},

	// Time.
	{name: "a duplicate while the first runs", opts: idemhttp.Options{Wait: -1},
		setUp: func(s *service) {
			s.handler = func(c call) error {
				if s.runs.Load() == 1 {
					s.wantProblem(request{}, idemhttp.CodeInFlight)
				}
				return s.numbered(c)
			}
		},
		check: once(http.StatusCreated),
	},
	{name: "many keys and duplicates on reused connections", opts: idemhttp.Options{Wait: time.Minute}, handler: echoBody, check: func(s *service) {
		const callers, keys = 8, 40
		var group sync.WaitGroup
		for caller := range callers {
			group.Go(func() {
				for i := range keys {
					n := (i + caller/2*10) % keys
					resp, err := s.try(request{key: fmt.Sprint("key-", n), body: fmt.Sprint(n)})
					assert.NoError(s, err)
					assert.Equal(s, fmt.Sprint(n), resp.body)
				}
			})
		}
		group.Wait()
		s.wantRuns(keys)
		for n := range keys {
			assert.Equal(s, "POST /v1/loans/1", s.record(fmt.Sprint("key-", n)).Operation)
		}
	}},
	{name: "a retry resumes from its steps", opts: idemhttp.Options{Resume: true},
		setUp: func(s *service) {
			var charges atomic.Int64
			s.handler = func(c call) error {
				charge, err := idem.Step(c.own, idem.AttemptFrom(c.own), "charge", func(context.Context) (int64, error) { return charges.Add(1), nil })
				if err != nil || s.runs.Load() == 1 {
					return c.fail(http.StatusBadGateway)
				}
				return c.send(http.StatusCreated, fmt.Sprint("charge ", charge))
			}
		},
		check: func(s *service) {
			assert.Equal(s, http.StatusBadGateway, s.do(request{}).status)
			assert.Equal(s, "charge 1", s.wantOnce(request{}, http.StatusCreated).body)
			assert.Equal(s, "charge 2", s.do(request{keyless: true}).body, "steps also work without a key")
		},
	},
	{name: "an error that is the attempt's verdict",
		setUp: func(s *service) {
			s.handler = func(c call) error {
				a := idem.AttemptFrom(c.own)
				verdict := a.Release
				if s.runs.Load() > 1 {
					verdict = a.Fail
				}
				return verdict(errors.New("no"))
			}
		},
		check: func(s *service) {
			assert.Equal(s, http.StatusInternalServerError, s.do(request{}).status)
			s.wantOnce(request{}, http.StatusInternalServerError)
		},
	},
	{name: "a refusal after a step says that it may have acted",
		handler: func(c call) error {
			_, _ = idem.Step(c.ctx, idem.AttemptFrom(c.ctx), "charge", func(context.Context) (int, error) { return 1, nil })
			if idem.AttemptFrom(c.ctx).Token().Key() == "void" {
				idemhttp.AttemptFrom(c.ctx).SetOutcome(idem.Void)
			} else {
				idemhttp.AttemptFrom(c.ctx).SetOutcome(idem.Fail)
			}
			return c.fail(http.StatusPaymentRequired)
		},
		check: func(s *service) {
			for _, key := range []string{"void", "fail", "fail"} {
				assert.Equal(s, "true", s.do(request{key: key}).header.Get(idemhttp.HeaderMayHaveActed), key)
			}
		},
	},
	{name: "a success while a step is unknown", opts: idemhttp.Options{Resume: true},
		handler: func(c call) error {
			_, _ = idem.Step(c.ctx, idem.AttemptFrom(c.ctx), "charge", func(context.Context) (int, error) { return 0, errors.New("timeout") })
			return c.send(http.StatusCreated, "charged")
		},
		check: func(s *service) {
			first := s.do(request{})
			assert.Equal(s, http.StatusConflict, first.status)
			assert.NotContains(s, first.body, "charged")
			assert.Equal(s, idem.StateIndeterminate, s.record("k").State)
		},
	},
}
