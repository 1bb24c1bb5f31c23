package idemhttp_test

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemhttp"
)

// A resettingBank is an HTTP/2 server that resets its first request's stream with
// a protocol error, which net/http's server cannot be made to do. Later ones get 200.
type resettingBank struct {
	url      *url.URL
	base     *http.Transport
	requests atomic.Int64
}

func newResettingBank(t *testing.T) *resettingBank {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	bank := &resettingBank{url: &url.URL{Scheme: "http", Host: listener.Addr().String()}, base: &http.Transport{Protocols: new(http.Protocols)}}
	bank.base.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(func() { assert.NoError(t, listener.Close()) })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() { <-t.Context().Done(); _ = conn.Close() }()
			go bank.serve(conn)
		}
	}()
	return bank
}

func (b *resettingBank) serve(conn net.Conn) {
	const (
		preface                        = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
		headers, resetStream, settings = 1, 3, 4
		endStreamAndHeaders            = 5
		protocolError, status200       = 1, 0x88
	)
	send := func(kind, flags byte, stream []byte, payload ...byte) {
		_, _ = conn.Write(append(append([]byte{0, 0, byte(len(payload)), kind, flags}, stream...), payload...))
	}
	_, _ = io.CopyN(io.Discard, conn, int64(len(preface)))
	send(settings, 0, make([]byte, 4))
	for frame := make([]byte, 9); ; {
		if _, err := io.ReadFull(conn, frame); err != nil {
			return
		}
		_, _ = io.CopyN(io.Discard, conn, int64(frame[1])<<8|int64(frame[2]))
		switch {
		case frame[3] != headers:
		case b.requests.Add(1) == 1:
			send(resetStream, 0, frame[5:], 0, 0, 0, protocolError)
		default:
			send(headers, endStreamAndHeaders, frame[5:], status200)
		}
	}
}

func TestNoResendAfterAStreamReset(t *testing.T) {
	for _, body := range []string{"", "pay"} {
		bank := newResettingBank(t)
		client := &http.Client{Transport: &idemhttp.Transport{Base: bank.base}}
		_, err := client.Post(bank.url.String(), "text/plain", strings.NewReader(body)) //nolint:bodyclose // there is no response
		assert.ErrorAs(t, err, new(*idemhttp.SendError))

		resp, err := client.Post(bank.url.String(), "text/plain", nil)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.EqualValues(t, 2, bank.requests.Load())
	}
}

func TestStreamResetIsRetriedIfAskedFor(t *testing.T) {
	bank := newResettingBank(t)
	client := &http.Client{Transport: &idemhttp.Transport{Base: bank.base, MaxRetries: 1, MinBackoff: 1}}
	resp, err := client.Post(bank.url.String(), "text/plain", nil)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	assert.EqualValues(t, 2, bank.requests.Load())
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestBaseCanAnswerAChallenge(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			g.runs.Add(1)
			if r.Header.Get("Authorization") == "" {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			_, _ = io.WriteString(w, strings.Repeat("x", 1<<20))
		}))
		base := g.client.Transport
		g.client.Transport = &idemhttp.Transport{Base: roundTripFunc(func(req *http.Request) (*http.Response, error) {
			challenge, err := base.RoundTrip(req)
			require.NoError(g, err)
			require.NoError(g, challenge.Body.Close())
			req = req.Clone(req.Context())
			req.Header.Set("Authorization", "Bearer 1")
			return base.RoundTrip(req)
		})}
		assert.Len(g, g.post("k").body, 1<<20)
		g.wantRuns(2)
	})
}

func TestGuardedProxySendsOnce(t *testing.T) {
	overBoth(t, func(g *rig) {
		bank := newResettingBank(g.T)
		proxy := httputil.NewSingleHostReverseProxy(bank.url)
		proxy.Transport, proxy.ErrorLog = &idemhttp.Transport{Base: bank.base}, log.New(io.Discard, "", 0)
		g.serve(idemhttp.Options{}, proxy.ServeHTTP)
		assert.Equal(g, http.StatusBadGateway, g.post("k").status)
		assert.EqualValues(g, 1, bank.requests.Load())
		g.wantUnknown(g.post("k"))
	})
}

func TestNoResendOfTheOtherKeyHeader(t *testing.T) {
	bank := newResettingBank(t)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, bank.url.String(), nil)
	require.NoError(t, err)
	req.Header.Set("X-Idempotency-Key", "mine")
	_, err = (&idemhttp.Transport{Base: bank.base}).RoundTrip(req) //nolint:bodyclose // there is no response
	var unsent *idemhttp.SendError
	require.ErrorAs(t, err, &unsent)
	assert.Equal(t, "mine", unsent.Key)
	assert.EqualValues(t, 1, bank.requests.Load())
}
