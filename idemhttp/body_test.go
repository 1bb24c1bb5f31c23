package idemhttp_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv/idemhttp"
)

// before makes step the rig's outer middleware.
func (g *rig) before(step func(*http.Request)) {
	g.outer = func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { step(r); next.ServeHTTP(w, r) })
	}
}

// send posts body with its length, or else chunked.
func (g *rig) send(key, mediaType, body string, chunked bool) answer {
	req := g.request(call{key: key, body: body})
	req.Header.Del("Content-Type")
	if mediaType != "" {
		req.Header.Set("Content-Type", mediaType)
	}
	if chunked {
		req.Body, req.GetBody, req.ContentLength = io.NopCloser(strings.NewReader(body)), nil, -1
	}
	return g.try(req)
}

func drain(r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }

func limit(r *http.Request) { r.Body = http.MaxBytesReader(nil, r.Body, 1<<20) }

func putBack(r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
}

// measure gives a body of unknown length its length, as docs/http.md advises.
func measure(r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
}

func TestConsumedBodyIsRefused(t *testing.T) {
	const object = `{"amount":1}`
	for name, c := range map[string]struct {
		mediaType, body string
		consume         func(*http.Request)
	}{
		"drained JSON":         {"application/json", object, drain},
		"drained form":         {"application/x-www-form-urlencoded", "amount=1", drain},
		"parsed form":          {"application/x-www-form-urlencoded", "amount=1", func(r *http.Request) { _ = r.ParseForm() }},
		"drained, then parsed": {"application/x-www-form-urlencoded", "amount=1", func(r *http.Request) { drain(r); _ = r.ParseForm() }},
		"drained bytes":        {"application/octet-stream", "1", drain},
		"no media type":        {"", object, drain},
		"drained and closed":   {"", object, func(r *http.Request) { drain(r); _ = r.Body.Close() }},
		"behind any wrapper":   {"", "1", func(r *http.Request) { r.Body = io.NopCloser(r.Body); drain(r) }},
		"behind a wrapper":     {"application/x-protobuf", "1", func(r *http.Request) { limit(r); drain(r) }},
	} {
		t.Run(name, func(t *testing.T) {
			overBoth(t, func(g *rig) {
				g.before(c.consume)
				g.serve(idemhttp.Options{}, g.numbered)
				for _, chunked := range []bool{true, false} {
					g.wantProblem(g.send("k", c.mediaType, c.body, chunked), http.StatusInternalServerError, idemhttp.CodeMisconfigured)
				}
				g.wantRuns(0)
			})
		})
	}
}

func TestDecodedBodyIsRefused(t *testing.T) {
	const object = `{"amount":1}`
	overBoth(t, func(g *rig) {
		g.before(func(r *http.Request) {
			_ = json.NewDecoder(io.LimitReader(r.Body, int64(len(object)))).Decode(new(any))
		})
		g.serve(idemhttp.Options{}, g.numbered)
		for _, body := range []string{object, object + "\n"} {
			g.wantProblem(g.send("k", "application/json", body, false), http.StatusInternalServerError, idemhttp.CodeMisconfigured)
		}
		g.wantRuns(0)
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestCopyThatOutlivesItsHandlerKeepsItsBytes(t *testing.T) {
	g, begun, resume, copied := newRig(t, 1), make(chan struct{}), make(chan struct{}), make(chan string)
	g.serve(idemhttp.Options{}, func(_ http.ResponseWriter, r *http.Request) {
		if g.runs.Load() > 1 {
			return
		}
		go io.Copy(writerFunc(func(p []byte) (int, error) { //nolint:errcheck // the writer never fails
			close(begun)
			<-resume
			copied <- string(p)
			return len(p), nil
		}), r.Body)
		<-begun
	})
	g.do(call{key: "first", body: "mine"})
	for i := range 20 {
		g.do(call{key: fmt.Sprint(i), body: "theirs"})
	}
	close(resume)
	assert.Equal(t, "mine", <-copied)
}

func TestEmptyBodyIsServed(t *testing.T) {
	overBoth(t, func(g *rig) {
		untouched := func(*http.Request) {}
		for i, c := range []struct {
			mediaType, body string
			chunked         bool
			outer           func(*http.Request)
			opts            idemhttp.Options
		}{
			{mediaType: "application/json", outer: untouched},
			{mediaType: "application/json", outer: drain},
			{mediaType: "application/json", body: "\n", outer: untouched},
			{mediaType: "application/json", chunked: true, outer: untouched, opts: idemhttp.Options{KeyOnly: true}},
			{mediaType: "text/plain", body: "\n", chunked: true, outer: limit},
			{chunked: true, outer: measure},
			{mediaType: "application/json", body: "{}", chunked: true, outer: putBack},
		} {
			g.before(c.outer)
			g.serve(c.opts, g.guard(c.opts, g.numbered).ServeHTTP)
			key := fmt.Sprint(i)
			first := g.send(key, c.mediaType, c.body, c.chunked)
			assert.Equal(g, http.StatusCreated, first.status, key)
			g.wantReplay(first, g.send(key, c.mediaType, c.body, false))
		}
	})
}

// An empty body of unknown length looks exactly like a drained one.
func TestBodyOfUnknownLengthMustNotBeEmpty(t *testing.T) {
	overBoth(t, func(g *rig) {
		for _, outer := range []func(*http.Request){func(*http.Request) {}, limit, putBack} {
			g.before(outer)
			g.serve(idemhttp.Options{}, g.numbered)
			for _, mediaType := range []string{"", "application/json", "application/octet-stream"} {
				p := g.wantProblem(g.send("k", mediaType, "", true), http.StatusInternalServerError, idemhttp.CodeMisconfigured)
				assert.Contains(g, p.Detail, "Content-Length: 0")
			}
		}
		g.wantRuns(0)
	})
}

func TestDrainedBodyAfterExpectIsRefused(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.before(drain)
		g.serve(idemhttp.Options{}, g.numbered)
		req := g.request(call{key: "k", body: `{"amount":1}`, header: http.Header{"Expect": {"100-continue"}}})
		req.ContentLength = -1
		g.wantProblem(g.try(req), http.StatusInternalServerError, idemhttp.CodeMisconfigured)
		g.wantRuns(0)
	})
}

func TestPartlyReadBodyIsRefused(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.before(func(r *http.Request) { _, _ = io.CopyN(io.Discard, r.Body, 8) })
		g.serve(idemhttp.Options{}, g.numbered)
		g.wantProblem(g.send("k", "text/plain", "amount=1&to=7", false), http.StatusInternalServerError, idemhttp.CodeMisconfigured)
		g.wantRuns(0)
	})
}

func TestBodyThatShrankInDecompressionIsServed(t *testing.T) {
	for _, removed := range [][]string{nil, {"Content-Encoding", "Content-Length"}} {
		g := newRig(t, 1)
		g.before(func(r *http.Request) {
			r.Body = io.NopCloser(strings.NewReader("{}"))
			for _, name := range removed {
				r.Header.Del(name)
			}
		})
		g.serve(idemhttp.Options{}, g.numbered)
		c := call{key: "k", body: "a longer stand-in for gzip", header: http.Header{"Content-Encoding": {"gzip"}}}
		g.wantReplay(g.do(c), g.do(c))
	}
}
