package idemhttp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"
	"sync/atomic"
)

var errResendStopped = errors.New("the HTTP/2 stream ended without a response")

// sendOnce sends req with body, and keeps http.Transport from resending it. That
// takes a key as permission when a reused HTTP/1 connection dies, and needs none when
// an HTTP/2 stream is reset, although in both cases the server may have acted.
func sendOnce(base http.RoundTripper, req *http.Request, body io.ReadCloser) (*http.Response, error) {
	once := req.WithContext(req.Context())
	once.Body, once.GetBody = body, nil
	if hasBody(once) { // which it cannot get again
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

// beforeHTTP2Resend calls stop when the transport turns to a connection although a
// key that it sent over HTTP/2 has no final response. It checks its context after
// that and before it writes. Other requests on the same context, such as Base's for
// an access token, do not count.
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
			} else if slices.ContainsFunc(keyHeaders, func(key string) bool { return strings.EqualFold(name, key) }) {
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
