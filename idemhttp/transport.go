package idemhttp

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/google/uuid"

	"github.com/idemkv/idemkv"
)

// A Transport gives each POST and PATCH a random key unless it has one, and can
// retry any request that has a key, with the same key and bytes. Other requests
// pass through. The zero value sends each request once, and keeps net/http from
// resending it, so it also suits a guarded handler or proxy that calls upstream.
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
	// ShouldRetry is given each attempt's response or error, and must not read the
	// body. The default is DefaultShouldRetry.
	ShouldRetry func(*http.Response, error) bool
}

// RoundTrip implements http.RoundTripper. Once it has tried to send a request that
// has a key, its error is a *SendError.
func (t *Transport) RoundTrip(original *http.Request) (*http.Response, error) {
	key := keyIn(original.Header)
	if key == "" && !slices.Contains(defaultMethods, original.Method) {
		resp, err := t.base().RoundTrip(original)
		if key = KeyOf(original.Response); err != nil && key != "" { // the GET that follows a 303
			err = &SendError{Key: key, Attempts: 1, Err: err}
		}
		return resp, err
	}
	req := original.WithContext(original.Context())
	if key == "" {
		// After a 307, http.Client builds a new request without the header that we added.
		if key = KeyOf(original.Response); key == "" {
			key = uuid.NewString()
		}
		req.Header = original.Header.Clone()
		setKey(req, key)
	}
	if err := t.prepare(req); err != nil {
		return nil, err
	}
	resp, attempts, err := t.send(req)
	if err != nil {
		return nil, &SendError{Key: key, Attempts: attempts, Err: err}
	}
	resp.Request = req
	return resp, nil
}

// CloseIdleConnections passes http.Client.CloseIdleConnections on to Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base()}).CloseIdleConnections()
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// prepare checks the settings, and gives req a GetBody if retries need one.
func (t *Transport) prepare(req *http.Request) error {
	if t.MaxRetries < 0 || t.MaxBodyBytes < 0 || min(t.MinBackoff, t.MaxBackoff, t.MaxRetryAfter) < 0 {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return invalid("a setting of Transport is negative")
	}
	if t.MaxRetries == 0 || !hasBody(req) || req.GetBody != nil {
		return nil
	}
	defer req.Body.Close()
	limit := cmp.Or(t.MaxBodyBytes, DefaultMaxBodyBytes)
	body, err := io.ReadAll(http.MaxBytesReader(nil, req.Body, limit))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return fmt.Errorf("idemhttp: %w: the body is over Transport.MaxBodyBytes (%d); raise that or set Request.GetBody", idemkv.ErrTooLarge, limit)
	} else if err != nil {
		return fmt.Errorf("idemhttp: reading the request body: %w", err)
	}
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	req.Body, _ = req.GetBody()
	if req.ContentLength <= 0 {
		req.ContentLength = int64(len(body))
	}
	return nil
}

func (t *Transport) send(req *http.Request) (resp *http.Response, attempts int, err error) {
	ctx, body := req.Context(), req.Body
	shouldRetry := t.ShouldRetry
	if shouldRetry == nil {
		shouldRetry = DefaultShouldRetry
	}
	pauses := backoff.ExponentialBackOff{RandomizationFactor: 0.5, Multiplier: 2}
	pauses.MaxInterval = cmp.Or(t.MaxBackoff, max(t.MinBackoff, 5*time.Second))
	pauses.InitialInterval = min(cmp.Or(t.MinBackoff, 100*time.Millisecond), pauses.MaxInterval)

	for attempts = 1; ; attempts++ {
		resp, err = sendOnce(t.base(), req, body)
		if attempts > t.MaxRetries || ctx.Err() != nil || !shouldRetry(resp, err) {
			return resp, attempts, err
		}
		asked := retryAfter(resp, time.Now())
		// Added, so that clients that were all told the same do not return together.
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
