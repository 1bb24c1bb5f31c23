package pgtest

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Proxy stands between clients and a Server on a TCP port of the loopback
// interface, and fails as a network does: without telling either side.
type Proxy struct {
	listener net.Listener
	route    atomic.Pointer[route]
	delay    atomic.Int64
	open     context.Context // ends with the test
	working  sync.WaitGroup
}

// A route is where new connections go. Connections made under an earlier route pass no more data.
type route struct{ server *Server }

// Proxy starts a proxy for s, which is closed when the test ends.
func (s *Server) Proxy(tb testing.TB) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	// tb.Context ends before the cleanups run, so pools need not wait for their silent connections.
	p := &Proxy{listener: listener, open: tb.Context()}
	p.Switch(s)
	context.AfterFunc(p.open, func() { _ = listener.Close() })
	tb.Cleanup(p.working.Wait)
	p.working.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.working.Go(func() { p.serve(client, p.route.Load()) })
		}
	})
	return p
}

// Address returns the proxy's host and port.
func (p *Proxy) Address() string { return p.listener.Addr().String() }

// URL returns the connection string of the database postgres.
func (p *Proxy) URL() string {
	return "postgres://postgres@" + p.Address() + "/postgres?sslmode=disable"
}

// Switch silences all present connections for good, and sends new ones to s.
// If s is nil, new ones are accepted and silent too.
func (p *Proxy) Switch(s *Server) { p.route.Store(&route{s}) }

// Delay holds back all that the server says by d.
func (p *Proxy) Delay(d time.Duration) { p.delay.Store(int64(d)) }

func (p *Proxy) serve(client net.Conn, r *route) {
	defer client.Close()
	defer context.AfterFunc(p.open, func() { _ = client.Close() })()
	if r.server == nil {
		<-p.open.Done()
		return
	}
	server, err := net.Dial("unix", r.server.Socket())
	if err != nil {
		return
	}
	defer server.Close()
	ended := make(chan struct{}, 2)
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(&wire{p, r, to, to == client}, from) // however it ends, the connection is over
		ended <- struct{}{}
	}
	p.working.Go(func() { relay(server, client) })
	p.working.Go(func() { relay(client, server) })
	if <-ended; p.route.Load() != r {
		<-p.open.Done() // a silenced connection does not even pass on its close
	}
}

// A wire is one direction of a connection.
type wire struct {
	proxy    *Proxy
	route    *route
	to       net.Conn
	toClient bool
}

func (w *wire) Write(data []byte) (int, error) {
	if w.toClient {
		time.Sleep(time.Duration(w.proxy.delay.Load()))
	}
	if w.proxy.route.Load() != w.route {
		return len(data), nil
	}
	return w.to.Write(data)
}
