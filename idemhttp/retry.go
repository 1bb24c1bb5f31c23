package idemhttp

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"time"
)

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
