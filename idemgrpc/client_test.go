package idemgrpc_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/memstore"
)

// echoKey makes the receipt's ID the call's key, if it has one.
func (r *rig) echoKey() {
	r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
		if a := idem.AttemptFrom(ctx); a != nil {
			return &paypb.Receipt{Id: a.Token().Key()}, nil
		}
		return &paypb.Receipt{}, nil
	})
}

func TestClientKeys(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		r.echoKey()
		c, req := s.dial(t, r.addr, &idemgrpc.ClientOptions{}), order()
		first, second := c.call(t.Context(), charge, req), c.call(t.Context(), charge, req)
		require.Len(t, first.receipt.Id, 36)
		require.NotEqual(t, first.receipt.Id, second.receipt.Id)
		require.Equal(t, "own", c.call(t.Context(), charge, req, idemgrpc.MetadataKey, "own").receipt.Id)
		require.Equal(t, "old", c.call(t.Context(), charge, req, "x-idempotency-key", "old").receipt.Id)

		for _, key := range []string{"", "order-1", `a, "b"`} {
			ctx, call := idemgrpc.WithKey(t.Context(), key)
			require.NoError(t, c.call(ctx, quote, order()).err, "a read does not take the key")
			for _, replayed := range []bool{false, true} {
				require.Equal(t, call.Key(), c.call(ctx, charge, req).receipt.GetId())
				require.Equal(t, replayed, call.Replayed())
			}
			requireRefusal(t, c.call(ctx, charge, order()), codes.Internal, idemgrpc.ReasonMisconfigured)
			requireRefusal(t, c.call(ctx, refund, req), codes.Internal, idemgrpc.ReasonMisconfigured)
		}

		r.failWith(s.error(codes.OutOfRange), nil)
		ctx, call := idemgrpc.WithKey(t.Context(), "")
		c.call(ctx, charge, req)
		c.call(ctx, charge, req)
		require.True(t, call.Replayed())

		ctx, _ = idemgrpc.WithKey(t.Context(), "")
		onlyRefunds := s.dial(t, r.addr, &idemgrpc.ClientOptions{Methods: []string{refund}})
		requireRefusal(t, onlyRefunds.call(ctx, charge, req), codes.Internal, idemgrpc.ReasonMisconfigured)
	})
}

func TestReusedConnectRequestGetsANewKey(t *testing.T) {
	r := stacks[1].start(t, idemgrpc.Options{})
	c, req := r.dial(t, r.addr, &idemgrpc.ClientOptions{}), connect.NewRequest(order())
	for range 2 {
		_, err := paypbconnect.NewPaymentsClient(c.http, c.url, c.opts...).Charge(t.Context(), req)
		require.NoError(t, err)
	}
	r.requireRuns(2)
}

func TestInnerInterceptorsCallGetsItsOwnKey(t *testing.T) {
	r := stacks[0].start(t, idemgrpc.Options{})
	c := r.dial(t, r.addr, &idemgrpc.ClientOptions{}, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == charge {
				assert.NoError(t, conn.Invoke(ctx, refund, req, new(paypb.Item)))
			}
			return next(ctx, method, req, reply, conn, opts...)
		}))
	ctx, _ := idemgrpc.WithKey(t.Context(), "k")
	require.NoError(t, c.call(ctx, charge, order()).err)
	r.requireRuns(2)
}

func TestConnectInterceptorOnTheWrongSide(t *testing.T) {
	r := stacks[1].start(t, idemgrpc.Options{})
	guard, err := idemconnect.NewServerInterceptor(r.store, idemconnect.Options{Scope: merchantOf})
	require.NoError(t, err)
	r.plain.opts = []connect.ClientOption{connect.WithInterceptors(guard)}
	require.Equal(t, codes.Internal, r.charge("k").code())

	keys, err := idemconnect.NewClientInterceptor(idemconnect.ClientOptions{})
	require.NoError(t, err)
	_, handler := paypbconnect.NewPaymentsHandler(connectService{r.run}, connect.WithInterceptors(keys))
	r.plain = r.dial(t, listenHTTP(t, handler), nil)
	require.Equal(t, codes.Internal, r.charge("k").code())
	r.requireRuns(0)
}

// A wire is a TCP proxy whose connections a test can cut.
type wire struct {
	addr  string
	mu    sync.Mutex
	conns []net.Conn
}

func newWire(t *testing.T, target string) *wire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	w := &wire{addr: listener.Addr().String()}
	t.Cleanup(func() { _ = listener.Close(); w.cut() })
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", target)
			if err != nil {
				_ = near.Close()
				continue
			}
			w.mu.Lock()
			w.conns = append(w.conns, near, far)
			w.mu.Unlock()
			go func() { _, _ = io.Copy(near, far) }()
			go func() { _, _ = io.Copy(far, near) }()
		}
	}()
	return w
}

func (w *wire) cut() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		_ = conn.Close()
	}
}

var retryPolicy = grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "waitForReady": true, "retryPolicy": {
	"maxAttempts": 5, "initialBackoff": "0.01s", "maxBackoff": "0.1s", "backoffMultiplier": 2,
	"retryableStatusCodes": ["UNAVAILABLE", "UNKNOWN"]}}]}`)

func TestRetryPolicy(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		if s.connectClient != nil {
			return // only grpc-go's client has one
		}
		t.Run("lost response", func(t *testing.T) {
			r := s.start(t, idemgrpc.Options{})
			w := newWire(t, r.addr)
			r.handle(func(context.Context, *paypb.ChargeRequest) (*paypb.Receipt, error) {
				w.cut()
				return &paypb.Receipt{Id: "ch_1"}, nil
			})
			a := s.dial(t, w.addr, &idemgrpc.ClientOptions{}, retryPolicy).call(t.Context(), charge, order())
			require.Equal(t, "ch_1", a.receipt.Id, a.err)
			require.True(t, a.replayed())
			r.requireRuns(1)
		})
		if s.connectServer {
			return // it sends a header before each error, after which grpc-go does not retry
		}
		t.Run("duplicate in flight", func(t *testing.T) {
			r := s.start(t, idemgrpc.Options{Wait: -1})
			started, release := r.block()
			go r.charge("k")
			<-started
			go func() {
				assert.Eventually(t, func() bool { return r.returned.Load() > 0 }, time.Minute, time.Millisecond)
				release()
			}()
			ctx, call := idemgrpc.WithKey(t.Context(), "k")
			a := s.dial(t, r.addr, &idemgrpc.ClientOptions{}, retryPolicy).call(ctx, charge, order())
			require.Equal(t, "late", a.receipt.Id, a.err)
			require.True(t, call.Replayed())
			r.requireRuns(1)
		})
		t.Run("unknown outcome ends the retries", func(t *testing.T) {
			r := s.start(t, idemgrpc.Options{})
			r.failWith(s.error(codes.Unavailable), nil)
			a := s.dial(t, r.addr, &idemgrpc.ClientOptions{}, retryPolicy).call(t.Context(), charge, order())
			requireRefusal(t, a, codes.Unknown, idemgrpc.ReasonOutcomeUnknown)
			require.EqualValues(t, 2, r.returned.Load())
			r.requireRuns(1)
		})
	})
}

func TestKeyDoesNotMakeNetHTTPResend(t *testing.T) {
	var requests atomic.Int32
	addr := listenHTTP(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); requests.Add(1) == 2 { // on the connection of the first
			panic(http.ErrAbortHandler)
		}
	}))
	c := stacks[1].dial(t, addr, &idemgrpc.ClientOptions{})
	c.call(t.Context(), charge, order())
	c.call(t.Context(), charge, order())
	require.EqualValues(t, 2, requests.Load())
}

// The handler calls a bank, and then answers with a code that would free its key.
func TestCallsUpstreamCount(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r, bank := s.start(t, idemgrpc.Options{}), s.start(t, idemgrpc.Options{})
		expect := func(key string, want idem.State, call func(context.Context)) {
			t.Helper()
			r.failWith(s.error(codes.PermissionDenied), call)
			r.charge(key)
			r.requireState(key, want)
		}
		c := s.dial(t, bank.addr, &idemgrpc.ClientOptions{})
		pay := func(ctx context.Context) { c.call(ctx, charge, order()) }
		expect("success", unknown, pay)
		expect("stream", unknown, func(ctx context.Context) { c.stream(ctx) })
		expect("read", free, func(ctx context.Context) { c.call(ctx, quote, order()) })
		expect("forwarded", free, func(ctx context.Context) {
			assert.Equal(t, idemgrpc.ReasonMisconfigured, c.call(ctx, charge, order(), idemgrpc.MetadataKey, "forwarded").reason())
		})
		expect("chosen", unknown, func(ctx context.Context) {
			ctx, _ = idemgrpc.WithKey(ctx, "chosen")
			assert.NoError(t, c.call(ctx, charge, order()).err)
		})
		for code, want := range map[codes.Code]idem.State{
			codes.Unauthenticated: free, codes.NotFound: free, codes.AlreadyExists: unknown, codes.Unavailable: unknown, codes.ResourceExhausted: unknown,
		} {
			bank.failWith(s.error(code), nil)
			expect(code.String(), want, pay)
		}

		bank.failWith(s.error(codes.Unauthenticated), checkpoint)
		expect("refused after the bank has acted", unknown, pay)

		// The first try is cut off, and the second refused.
		w, tries := newWire(t, bank.addr), new(atomic.Int32)
		bank.failWith(s.error(codes.Unauthenticated), func(context.Context) {
			if tries.Add(1) == 1 {
				w.cut()
			}
		})
		c = s.dial(t, w.addr, &idemgrpc.ClientOptions{}, retryPolicy)
		c.opts = append(c.opts, connect.WithInterceptors(connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
			return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
				_, _ = next(ctx, req)
				return next(ctx, req)
			}
		})))
		expect("second try", unknown, pay)
		require.EqualValues(t, 2, tries.Load())

		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close()
		refuse := func(context.Context, string) (net.Conn, error) { return nil, net.ErrClosed }
		if c = s.dial(t, listener.Addr().String(), &idemgrpc.ClientOptions{}, grpc.WithContextDialer(refuse)); c.http != nil {
			c.http.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, addr string) (net.Conn, error) { return refuse(ctx, addr) }
		}
		expect("no connection", free, pay)
	})
}

func TestInnerGuardWithAnotherKeyCounts(t *testing.T) {
	store := newStore(t, memstore.Options{})
	var chain []grpc.ServerOption
	for _, scope := range []string{merchant, "inner"} {
		guard, err := idemgrpc.ServerOptions(store, idemgrpc.Options{Scope: func(context.Context) string { return scope }})
		require.NoError(t, err)
		chain = append(chain, guard...)
	}
	r, server := &rig{t: t, store: store}, grpc.NewServer(chain...)
	r.failWith(r.error(codes.PermissionDenied), checkpoint)
	paypb.RegisterPaymentsServer(server, grpcService{run: r.run})
	r.plain = r.dial(t, listenGRPC(t, server), nil)
	r.charge("k")
	r.requireState("k", unknown)
}
