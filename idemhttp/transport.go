package idemhttp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"uuid"

	"github.com/cenkalti/backoff/v7"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// A Transport gives each POST and PATCH a random key unless it has one, and can
// retry any request that has a key, with the same key and bytes. Other requests
// pass through. The zero value sends each request once, and keeps net/http from
// resending it, so it also suits a guarded handler or proxy that calls upstream.
// There, give requests the handler's context: the middleware then knows what was
// sent, and does not free a key after a request that may have acted.
//
// It is safe for concurrent use.
type Transport struct {
	// Base sends each attempt. The default is http.DefaultTransport. Its
	// ResponseHeaderTimeout bounds one attempt, and the request's context all of them.
	Base http.RoundTripper
	// MaxRetries is how many attempts may follow the first. The default is none:
	// set it only for servers that honour keys, or a retry pays twice.
	MaxRetries int
	// MinBackoff is the first pause, which doubles up to MaxBackoff. Each is varied
	// by up to half. The defaults are 100 milliseconds and 5 seconds.
	MinBackoff, MaxBackoff time.Duration
	// MaxRetryAfter is the longest Retry-After that is waited for. A response that
	// asks for more is returned. The default is a minute.
	MaxRetryAfter time.Duration
	// MaxBodyBytes limits the copy kept for retries of a request without GetBody. A
	// longer body is refused before anything is sent. The default is 32 MiB.
	MaxBodyBytes int64
	// QuoteKey sends Idempotency-Key as a quoted string, for servers that insist on the
	// draft's form. KeyOf and SendError still have the key as it was given. The default
	// is a bare key, since other servers take the quotes for a part of it.
	QuoteKey bool
	// ShouldRetry is given each attempt's response or error, and must not read the
	// body. The default is DefaultShouldRetry.
	ShouldRetry func(*http.Response, error) bool
}

// RoundTrip implements http.RoundTripper. Once it has tried to send a request that
// has a key, its error is a *SendError.
func (t *Transport) RoundTrip(original *http.Request) (*http.Response, error) {
	key := keyIn(original.Header)
	if key == "" && !slices.Contains(defaultMethods, original.Method) {
		return t.passThrough(original)
	}
	req := original.WithContext(original.Context())
	if key == "" {
		// After a 307, http.Client builds a new request without the header that we added.
		if key = KeyOf(original.Response); key == "" {
			key = uuid.New().String()
		}
		req.Header = original.Header.Clone()
		setKey(req, key)
	}
	wire, err := t.prepare(req)
	if err != nil {
		return nil, err
	}
	resp, attempts, err := t.send(wire)
	if err != nil {
		return nil, &SendError{Key: key, Attempts: attempts, Err: err}
	}
	resp.Request = req
	return resp, nil
}

// passThrough sends a request that has no key and needs none.
func (t *Transport) passThrough(req *http.Request) (*http.Response, error) {
	guarded := attemptAffectedBy(req)
	guarded.CountCall(1)
	resp, err := t.base().RoundTrip(req)
	if err == nil && cleanlyRefused(resp, nil) { // an error may be that of Base's own resend
		guarded.CountCall(-1)
	}
	if key := KeyOf(req.Response); err != nil && key != "" { // the GET that follows a 303
		err = &SendError{Key: key, Attempts: 1, Err: err}
	}
	return resp, err
}

// attemptAffectedBy returns the attempt of the guarded handler that sends req, or nil
// if there is none or req only reads.
func attemptAffectedBy(req *http.Request) *idem.Attempt {
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return nil
	}
	return idem.AttemptFrom(req.Context())
}

// CloseIdleConnections passes http.Client.CloseIdleConnections on to Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base()}).CloseIdleConnections()
}

func (t *Transport) base() http.RoundTripper { return cmp.Or(t.Base, http.DefaultTransport) }

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// prepare checks the settings, and returns req as it is to be sent.
func (t *Transport) prepare(req *http.Request) (wire *http.Request, err error) {
	header := req.Header
	if t.MaxRetries < 0 || t.MaxBodyBytes < 0 || min(t.MinBackoff, t.MaxBackoff, t.MaxRetryAfter) < 0 {
		err = invalid("a setting of Transport is negative")
	} else if t.QuoteKey {
		header, err = withKeyQuoted(header)
	}
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	}
	if err = t.keepBody(req); err != nil {
		return nil, err
	}
	wire = req.WithContext(req.Context())
	wire.Header = header
	return wire, nil
}

// keepBody gives req a GetBody if retries need one.
func (t *Transport) keepBody(req *http.Request) error {
	if t.MaxRetries == 0 || !hasBody(req) || req.GetBody != nil {
		return nil
	}
	defer req.Body.Close()
	limit := cmp.Or(t.MaxBodyBytes, DefaultMaxBodyBytes)
	body, err := io.ReadAll(http.MaxBytesReader(nil, req.Body, limit))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return fmt.Errorf("idemhttp: %w: the body is over Transport.MaxBodyBytes (%d); raise that or set Request.GetBody", idem.ErrTooLarge, limit)
	} else if err != nil {
		return fmt.Errorf("idemhttp: reading the request body: %w", err)
	}
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	req.Body, _ = req.GetBody()
	if req.ContentLength <= 0 {
		req.ContentLength = int64(len(body))
	}
	if req.ContentLength == 0 {
		req.Body = http.NoBody // or it would be sent without a length
	}
	return nil
}

func (t *Transport) send(req *http.Request) (resp *http.Response, attempts int, err error) {
	ctx, body := req.Context(), req.Body
	guarded := attemptAffectedBy(req)
	shouldRetry := t.ShouldRetry
	if shouldRetry == nil {
		shouldRetry = DefaultShouldRetry
	}
	pauses := backoff.ExponentialBackOff{RandomizationFactor: 0.5, Multiplier: 2}
	pauses.MaxInterval = cmp.Or(t.MaxBackoff, max(t.MinBackoff, 5*time.Second))
	pauses.InitialInterval = min(cmp.Or(t.MinBackoff, 100*time.Millisecond), pauses.MaxInterval)

	for attempts = 1; ; attempts++ {
		guarded.CountCall(1)
		resp, err = sendOnce(t.base(), req, body)
		if cleanlyRefused(resp, err) {
			guarded.CountCall(-1)
		}
		if attempts > t.MaxRetries || ctx.Err() != nil || !shouldRetry(resp, err) {
			return resp, attempts, err
		}
		asked := retryAfter(resp, time.Now())
		// The jitter is added, so that clients with the same Retry-After do not return together.
		pause := asked + pauses.NextBackOff()
		deadline, bounded := ctx.Deadline()
		if asked > cmp.Or(t.MaxRetryAfter, time.Minute) || bounded && time.Until(deadline) < pause {
			return resp, attempts, err
		}
		if err = wait(ctx, pause, resp); err == nil && hasBody(req) {
			body, err = req.GetBody()
		}
		if err != nil {
			return nil, attempts, err
		}
	}
}

// A SendError is the error of a Transport that tried and got no final response.
// The server may have acted, so send the request again only with this Key.
//
// http.Client.Timeout replaces the error with one of its own. With that, use
// EnsureKey to know the key beforehand.
type SendError struct {
	Key      string
	Attempts int
	Err      error
}

// Error leaves the key out.
func (e *SendError) Error() string {
	return fmt.Sprintf("idemhttp: outcome unknown after attempt %d: %v", e.Attempts, e.Err)
}

// Unwrap returns e.Err.
func (e *SendError) Unwrap() error { return e.Err }

// Timeout keeps url.Error.Timeout working, which does not unwrap.
func (e *SendError) Timeout() bool {
	cause, ok := errors.AsType[net.Error](e.Err)
	return ok && cause.Timeout()
}

// DefaultShouldRetry retries errors other than a bad certificate; 408, 425, 429,
// 500, 502, 503 and 504; and a 400 or 409 that has Retry-After. It never retries
// a replay, which would be the same again.
func DefaultShouldRetry(resp *http.Response, err error) bool {
	if err != nil {
		_, badCertificate := errors.AsType[*tls.CertificateVerificationError](err)
		return !badCertificate
	}
	if isReplay(resp) {
		return false
	}
	switch resp.StatusCode {
	case http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return invitesRetry(resp.StatusCode, resp.Header)
}

// maxDrainBytes is how much of an unwanted response is read to keep its connection.
const maxDrainBytes = 64 << 10

// wait pauses, and meanwhile disposes of the last response, whose body may never end.
func wait(ctx context.Context, pause time.Duration, last *http.Response) error {
	if last != nil && last.Body != nil {
		defer last.Body.Close()
		go func() { _, _ = io.CopyN(io.Discard, last.Body, maxDrainBytes) }()
	}
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// retryAfter returns the pause that resp asks for, in seconds or as a date.
func retryAfter(resp *http.Response, now time.Time) time.Duration {
	if resp == nil {
		return 0
	}
	value := resp.Header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds >= 0 {
		return time.Duration(min(seconds, math.MaxInt32) * float64(time.Second))
	}
	then, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if sent, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
		now = sent // the server's clock, which ours may be far from
	}
	return max(then.Sub(now), 0)
}

var errResendStopped = errors.New("the HTTP/2 stream ended without a response")

// sendOnce sends req with body, and keeps http.Transport from resending it although the
// server may have acted. http.Transport resends a request with a key when a reused HTTP/1
// connection dies, and any request when its HTTP/2 stream is reset.
func sendOnce(base http.RoundTripper, req *http.Request, body io.ReadCloser) (*http.Response, error) {
	once := req.WithContext(req.Context())
	once.Body, once.GetBody = body, nil
	if hasBody(once) { // without GetBody, it cannot be resent
		return base.RoundTrip(once)
	}
	// An empty stand-in for the body would lose Content-Length: 0, which servers insist on.
	once.Header = withKeyHidden(req.Header)
	ctx, cancel := context.WithCancelCause(req.Context())
	resp, err := base.RoundTrip(once.WithContext(httptrace.WithClientTrace(ctx, beforeHTTP2Resend(func() { cancel(errResendStopped) }))))
	if err != nil && errors.Is(context.Cause(ctx), errResendStopped) {
		err = errResendStopped
	}
	if err != nil || resp.Body == nil || resp.StatusCode == http.StatusSwitchingProtocols {
		cancel(nil)
		return resp, err
	}
	resp.Body = cancelOnClose{resp.Body, cancel}
	return resp, nil
}

// withKeyHidden respells the keys that the HTTP/1 transport looks for.
func withKeyHidden(header http.Header) http.Header {
	header = header.Clone()
	for _, name := range keyHeaders {
		if values, ok := header[name]; ok {
			delete(header, name)
			header[strings.ToLower(name)] = values
		}
	}
	return header
}

// beforeHTTP2Resend calls stop if the transport asks for a connection while a key that it
// sent over HTTP/2 has no final response. That is early enough, since the transport checks
// its context before it writes. Requests without a key, such as Base's own for an access
// token, do not count.
func beforeHTTP2Resend(stop func()) *httptrace.ClientTrace {
	var isHTTP2, keySent, answered atomic.Bool
	check := func() {
		if isHTTP2.Load() && keySent.Load() && !answered.Load() {
			stop()
		}
		isHTTP2.Store(false)
		keySent.Store(false)
		answered.Store(false)
	}
	return &httptrace.ClientTrace{
		GetConn: func(string) { check() },
		GotConn: func(httptrace.GotConnInfo) { check() },
		WroteHeaderField: func(name string, _ []string) {
			if name == ":method" {
				isHTTP2.Store(true)
			} else if frontend.ContainsFold(keyHeaders, name) {
				keySent.Store(true)
			}
		},
		GotFirstResponseByte: func() { answered.Store(true) },
		Got1xxResponse:       func(int, textproto.MIMEHeader) error { answered.Store(false); return nil },
	}
}

type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (b cancelOnClose) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
