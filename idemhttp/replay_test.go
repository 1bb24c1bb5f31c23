package idemhttp_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func TestEveryStatus(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, answerWithKey)
		firsts := map[int]answer{}
		for status := 200; status < 600; status++ {
			firsts[status] = g.post(strconv.Itoa(status))
			require.Equal(g, status, firsts[status].status)
		}
		g.reopen()
		released := map[int]bool{307: true, 308: true, 401: true, 403: true, 408: true, 412: true, 425: true, 428: true, 429: true}
		for status, first := range firsts {
			key := strconv.Itoa(status)
			state, retry := g.record(key).State, g.post(key)
			switch {
			case released[status]:
				assert.Equal(g, idemkv.StateFree, state, key)
				assert.False(g, retry.replayed, key)
			case status >= 499:
				g.wantUnknown(retry)
			default:
				assert.Equal(g, status >= 400, state == idemkv.StateFailed, key)
				g.wantReplay(first, retry)
			}
		}
		g.wantRuns(len(firsts) + len(released))
	})
}

// TestResponsesAreFaithful compares the first response and the replay with what
// the same handler gives without the middleware.
func TestResponsesAreFaithful(t *testing.T) {
	handlers := map[string]http.HandlerFunc{
		"nothing":    func(http.ResponseWriter, *http.Request) {},
		"no-content": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) },
		"sniffed":    func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "<html>\x00\xff") },
		"unsniffed": func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Content-Type"] = nil
			fmt.Fprint(w, "<html>")
		},
		"headers": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/loans/1")
			w.Header().Set("ETag", `"v1"`)
			w.Header()["Link"] = []string{"<c>", "<a>", "<b>", "<a>"}
			w.WriteHeader(http.StatusCreated)
			w.Header().Set("Location", "too late")
			w.WriteHeader(http.StatusInternalServerError)
		},
		"flushes": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/plain")
			for i := range 5 {
				fmt.Fprint(w, i)
				w.(http.Flusher).Flush()
			}
		},
		"copies": func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.CopyN(w, strings.NewReader(strings.Repeat("payload ", 9000)), 70_000)
		},
		"hints": func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusAccepted)
		},
		"trailers": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Checksum")
			fmt.Fprint(w, "body")
			w.Header().Set("Checksum", "1")
			w.Header().Set(http.TrailerPrefix+"Undeclared", "2")
		},
	}
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) { handlers[r.URL.Path[1:]](w, r) })
		for name := range handlers {
			c := call{target: "/" + name}
			bare := g.do(c)
			c.key = name
			first := g.do(c)
			g.reopen()
			retry := g.do(c)
			g.wantReplay(first, retry)
			for _, a := range []answer{bare, first, retry} {
				for header := range a.header {
					if strings.HasPrefix(header, "Idempoten") || header == "Date" || header == "Content-Length" || header == idemhttp.HeaderRequestID {
						delete(a.header, header)
					}
				}
				assert.Equal(g, bare.status, a.status, name)
				assert.Equal(g, bare.header, a.header, name)
				assert.Equal(g, bare.trailer, a.trailer, name)
				assert.Equal(g, bare.body, a.body, name)
			}
		}
	})
}

func TestReplayNamesTheFirstRequest(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{Retention: 2 * time.Hour}, g.numbered)
		first := g.post("k")
		g.advance(time.Hour)
		retry := g.do(call{key: `"k"`, header: http.Header{"X-Request-Id": {"second"}}})
		g.wantReplay(first, retry)
		assert.NotEmpty(g, first.header.Get("X-Request-Id"))
		assert.Equal(g, first.header.Get("X-Request-Id"), retry.header.Get("Idempotency-Original-Request-Id"))
		assert.Equal(g, "second", retry.header.Get("X-Request-Id"))
		assert.Equal(g, "2030-01-02T03:04:05Z", retry.header.Get("Idempotency-Original-Time"))
		assert.Equal(g, "2030-01-02T05:04:05Z", retry.header.Get("Idempotency-Expires"))

		odd := g.do(call{key: "odd", header: http.Header{"X-Request-Id": {strings.Repeat("é", 200)}}})
		assert.Equal(g, http.StatusCreated, odd.status, "a useless request ID is replaced")
	})
}

func TestOuterHeadersAreNotTheHandlers(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.outer = func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				for _, name := range []string{"Untouched", "Vary", "Replaced", "Deleted"} {
					w.Header().Set(name, r.Header.Get("Origin"))
				}
				next.ServeHTTP(w, r)
			})
		}
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Add("Vary", "inner")
			w.Header().Set("Replaced", "inner")
			w.Header().Del("Deleted")
		})
		for _, origin := range []string{"first", "second"} {
			h := g.do(call{key: "k", header: http.Header{"Origin": {origin}}}).header
			assert.Equal(g, []string{origin}, h["Untouched"])
			assert.Equal(g, []string{origin, "inner"}, h["Vary"])
			assert.Equal(g, []string{"inner"}, h["Replaced"])
			assert.Empty(g, h["Deleted"])
		}
		g.wantRuns(1)
	})
}

// gzipWriter has no Flush, only Unwrap, like many wrappers.
type gzipWriter struct {
	http.ResponseWriter
	zip *gzip.Writer
}

func (w gzipWriter) Write(p []byte) (int, error) { return w.zip.Write(p) }
func (w gzipWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func withGzip(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Accept-Encoding") == "gzip" {
			w.Header().Set("Content-Encoding", "gzip")
			zip := gzip.NewWriter(w)
			defer zip.Close()
			w = gzipWriter{w, zip}
		}
		next.ServeHTTP(w, r)
	})
}

func TestGzipOutside(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.outer = withGzip
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			g.numbered(w, r)
			assert.NoError(g, http.NewResponseController(w).Flush())
			assert.NoError(g, http.NewResponseController(w).SetWriteDeadline(time.Time{}))
		})
		first := g.do(call{key: "k", header: http.Header{"Accept-Encoding": {"gzip"}}})
		assert.Equal(g, http.StatusCreated, first.status, "the flush went past the middleware")
		unzipped, err := gzip.NewReader(strings.NewReader(first.body))
		require.NoError(g, err)
		text, err := io.ReadAll(unzipped)
		require.NoError(g, err)
		first.body = string(text)

		retry := g.post("k")
		g.wantReplay(first, retry)
		assert.Empty(g, retry.header.Get("Content-Encoding"))
	})
}

func TestSecretsAreNotStored(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Set-Cookie", "session=SECRET")
			w.Header()["set-cookie"] = []string{"other=SECRET"}
			w.Header().Set("Connection", "x-hop")
			w.Header().Set("X-Hop", "SECRET")
			w.Header().Set("Proxy-Authenticate", "SECRET")
			fmt.Fprint(w, "VISIBLE")
		})
		c := call{key: "k", target: "/loans?card=SECRET", body: `"SECRET"`, header: http.Header{"Authorization": {"SECRET"}}}
		first, retry := g.do(c), g.do(c)
		g.wantReplay(first, retry)
		assert.Len(g, first.header["Set-Cookie"], 2)
		assert.NotContains(g, fmt.Sprint(retry.header), "SECRET")

		var onDisk []byte
		require.NoError(g, fs.WalkDir(os.DirFS(g.dir), ".", func(path string, d fs.DirEntry, err error) error {
			if err == nil && !d.IsDir() {
				content, _ := fs.ReadFile(os.DirFS(g.dir), path)
				onDisk = append(onDisk, content...)
			}
			return err
		}))
		assert.True(g, bytes.Contains(onDisk, []byte("VISIBLE")), "the search cannot see stored text")
		assert.False(g, bytes.Contains(onDisk, []byte("SECRET")))
	})
}

func TestErasedResultStillDeduplicates(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, answerWithKey)
		for key, state := range map[string]idemkv.State{"201": idemkv.StateCompleted, "402": idemkv.StateFailed} {
			g.post(key)
			_, err := g.eng.Load().Erase(g.Context(), merchant, key, "asked to")
			require.NoError(g, err)
			retry := g.post(key)
			assert.Equal(g, state, g.wantProblem(retry, http.StatusGone, idemhttp.CodeResultUnavailable).State)
			assert.True(g, retry.replayed)
		}
		g.wantRuns(2)
	})
}

func TestResponseTooLargeToStore(t *testing.T) {
	overBoth(t, func(g *rig) {
		// The second limit is the store's, and is found out only on storing.
		for _, c := range []struct{ limit, size int }{{1000, 1001}, {1000, 1 << 20}, {8 << 20, idemkv.DefaultMaxResultBytes}} {
			key, text := fmt.Sprint(c.size), strings.Repeat("x", c.size)
			g.serve(idemhttp.Options{MaxResponseBytes: c.limit}, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Location", "/reports/1")
				fmt.Fprint(w, text[:600])
				fmt.Fprint(w, text[600:])
				w.(http.Flusher).Flush()
			})
			first := g.post(key)
			assert.True(g, first.body == text)
			assert.Equal(g, "/reports/1", first.header.Get("Location"))
			assert.Equal(g, "false", first.header.Get(idemhttp.HeaderStored))
			p := g.wantProblem(g.post(key), http.StatusGone, idemhttp.CodeResultUnavailable)
			assert.Equal(g, idemkv.StateCompleted, p.State)
		}
		g.wantRuns(3)
	})
}

func TestLargestResponseIsStored(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, idemhttp.DefaultMaxResponseBytes))
	})
	assert.Empty(t, g.post("k").header.Get(idemhttp.HeaderStored))
	assert.Equal(t, idemhttp.DefaultMaxResponseBytes, len(g.post("k").body))
	g.wantRuns(1)
}

func TestHeadersOfOneExchangeGoToTheFirstCaller(t *testing.T) {
	names := []string{"Date", "X-Request-Id", "Authorization", "X-Api-Key", "x-csrf-token", "Traceparent", "X-RateLimit-Remaining", "Idempotency-Stored"}
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
			for _, name := range names {
				w.Header()[name] = []string{"FIRST"}
			}
			w.Header().Set("X-Payment-Token", "kept")
			w.Header().Set(http.TrailerPrefix+"Server-Timing", "FIRST")
		})
		first, retry := g.post("k"), g.do(call{key: "k", header: http.Header{"X-Request-Id": {"second"}}})
		for _, name := range names {
			assert.Equal(g, "FIRST", first.header.Get(name), name)
		}
		assert.NotContains(g, fmt.Sprint(retry.header, retry.trailer), "FIRST")
		assert.NotContains(g, string(g.record("k").Result.Body), "FIRST")
		assert.Equal(g, "second", retry.header.Get("X-Request-Id"))
		assert.Equal(g, "kept", retry.header.Get("X-Payment-Token"))
	})
}

func TestCredentialsThatWereStoredEarlierAreNotReplayed(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	// Result leaves the header out, so it is stored under another name of the same length.
	res, err := idemhttp.Response{Header: http.Header{"Placeholder13": {"SECRET"}}}.Result()
	require.NoError(t, err)
	res.Body = bytes.Replace(res.Body, []byte("Placeholder13"), []byte("Authorization"), 1)
	_, err = g.Update(t.Context(), g.claimAsVersion1(call{key: "k"}), idemkv.Update{Kind: idemkv.Complete, Result: res})
	require.NoError(t, err)
	retry := g.post("k")
	assert.Equal(t, http.StatusOK, retry.status)
	assert.True(t, retry.replayed)
	assert.NotContains(t, fmt.Sprint(retry.header), "SECRET")
}
