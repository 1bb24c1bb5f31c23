package peer

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/valyala/fasthttp"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/workload"
)

const (
	route       = "/v1/loans"
	contentType = "application/json"
	headerScope = "X-Merchant"
	headerCall  = "X-Call"
)

// An httpService is a server on loopback and the client that calls it. The client
// is fasthttp's for every server, since it takes the least of their CPU.
type httpService struct {
	listener net.Listener
	client   *fasthttp.HostClient
	shutdown func() error

	calls atomic.Int64
	// results holds each call's result until the handler takes it. That tells the
	// caller whether the handler ran, without trusting the middleware's word.
	results sync.Map
}

func listenHTTP() (*httpService, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return &httpService{listener: listener, client: &fasthttp.HostClient{
		Addr: listener.Addr().String(), MaxConns: 1 << 16,
		MaxIdemponentCallAttempts: 1, // a silent retry would pass for a replay
	}}, nil
}

// effect is the handler's work. It returns the response's body.
func (s *httpService) effect(call string) []byte {
	result, _ := s.results.LoadAndDelete(call)
	body, _ := result.([]byte)
	return body
}

func (s *httpService) Serve(_ context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	return s.exchange(&req, result, s.client.Do)
}

func (s *httpService) exchange(req *idemkv.Request, result []byte, send func(*fasthttp.Request, *fasthttp.Response) error) (workload.Outcome, []byte, error) {
	out, in := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
	defer fasthttp.ReleaseRequest(out)
	defer fasthttp.ReleaseResponse(in)
	call := strconv.FormatInt(s.calls.Add(1), 10)
	out.SetRequestURI(route)
	out.SetHost(s.client.Addr)
	out.Header.SetMethod(http.MethodPost)
	out.Header.SetContentType(contentType)
	out.Header.Set(idemhttp.HeaderKey, req.Key)
	out.Header.Set(idemhttp.HeaderRequestID, req.RequestID)
	out.Header.Set(headerScope, req.Scope)
	out.Header.Set(headerCall, call)
	out.SetBodyRaw(fmt.Appendf(nil, `{"amount":125000,"currency":"EUR","customer":"%x"}`, req.Fingerprint[:]))

	s.results.Store(call, result)
	err := send(out, in)
	_, skipped := s.results.LoadAndDelete(call)
	switch {
	case err != nil:
		return 0, nil, err
	case skipped && in.StatusCode() == http.StatusConflict:
		return workload.InFlight, nil, nil
	case in.StatusCode() != http.StatusCreated:
		return 0, nil, fmt.Errorf("status %d: %s", in.StatusCode(), in.Body())
	case skipped:
		return workload.Replayed, bytes.Clone(in.Body()), nil
	}
	return workload.Won, nil, nil
}

// preloadThrough returns a Preload that calls the server's handler without the network.
func (s *httpService) preloadThrough(handler fasthttp.RequestHandler) func(context.Context, Completed) error {
	send := func(out *fasthttp.Request, in *fasthttp.Response) error {
		var call fasthttp.RequestCtx
		call.Init(out, nil, nil)
		handler(&call)
		call.Response.CopyTo(in)
		return nil
	}
	return func(ctx context.Context, completed Completed) error {
		return inParallel(ctx, completed, func(_ context.Context, req idemkv.Request, result []byte) error {
			_, _, err := s.exchange(&req, result, send)
			return err
		})
	}
}

func (s *httpService) Close() error {
	s.client.CloseIdleConnections()
	return s.shutdown()
}
