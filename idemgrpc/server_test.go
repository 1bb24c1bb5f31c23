package idemgrpc_test

import (
	"context"
	"errors"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

func TestConcurrentDuplicatesRunOnce(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{Wait: time.Minute})
		answers := make([]answer, 16)
		var callers sync.WaitGroup
		for i := range answers {
			callers.Go(func() { answers[i] = r.charge("k") })
		}
		callers.Wait()
		replays := 0
		for _, a := range answers {
			require.NoError(t, a.err)
			requireSame(t, &paypb.Receipt{Id: "ch_1", Amount: 1200}, a.receipt)
			if a.replayed() {
				replays++
			}
		}
		require.Equal(t, len(answers)-1, replays)
		r.requireRuns(1)
	})
}

func TestKeysAsPeopleSendThem(t *testing.T) {
	const name, alias = idemgrpc.MetadataKey, "x-idempotency-key"
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		require.NoError(t, r.charge("k").err)
		for _, pairs := range [][]string{{name, `"k"`}, {name, `"k";v=1`}, {name, "k", name, `"k"`}, {alias, "k"}, {name, "k", alias, "k"}} {
			require.True(t, r.plain.call(t.Context(), charge, order(), pairs...).replayed(), pairs)
		}
		for _, pairs := range [][]string{
			{name, "k", name, "l"}, {name, "k", alias, "l"}, {name, "k,l"}, {name, ""}, {name, `""`}, {name, `"k`}, {name, strings.Repeat("k", 256)},
		} {
			requireRefusal(t, r.plain.call(t.Context(), charge, order(), pairs...), codes.InvalidArgument, idemgrpc.ReasonKeyInvalid)
		}
		r.requireRuns(1)
	})
}

func TestScopes(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		require.NoError(t, r.charge("k").err)
		require.Equal(t, "ch_11", r.charge("k", "merchant", "another").receipt.Id)
		requireRefusal(t, r.charge("k", "merchant", ""), codes.PermissionDenied, idemgrpc.ReasonScopeMissing)
		r.requireRuns(2)
	})
}

func TestWhichCallsAreGuarded(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		for range 2 {
			require.NoError(t, r.plain.call(t.Context(), charge, order()).err)
			require.NoError(t, r.send(quote, order(), "k").err)
		}
		r.requireRuns(4)

		r = s.start(t, idemgrpc.Options{RequireKey: true, Methods: []string{charge}})
		requireRefusal(t, r.plain.call(t.Context(), charge, order()), codes.InvalidArgument, idemgrpc.ReasonKeyMissing)
		require.NoError(t, r.plain.call(t.Context(), refund, order()).err)
		r.requireRuns(1)
	})
}

func TestStreamWithKeyIsRefused(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		requireRefusal(t, r.plain.stream(t.Context(), idemgrpc.MetadataKey, "k"), codes.Unimplemented, idemgrpc.ReasonStreamUnsupported)
		keyed := s.dial(t, r.addr, &idemgrpc.ClientOptions{})
		ctx, _ := idemgrpc.WithKey(t.Context(), "k")
		requireRefusal(t, keyed.stream(ctx), codes.Unimplemented, idemgrpc.ReasonStreamUnsupported)
		r.requireRuns(0)
		require.NoError(t, keyed.stream(t.Context()).err)
	})
}

func TestWhatMakesADifferentRequest(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{
			IgnoreFields:        []string{"idemkv.pay.ChargeRequest.sent_at"},
			FingerprintMetadata: []string{"API-Version"},
			Normalize:           func(_ string, req proto.Message) { delete(req.(*paypb.ChargeRequest).Labels, "try") },
			Reference: func(_ context.Context, req proto.Message) (string, error) {
				return req.(*paypb.ChargeRequest).Order, nil
			},
		})
		r.handle(func(_ context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
			assert.Equal(t, "1", req.Labels["try"], "the handler gets the original")
			return &paypb.Receipt{}, nil
		})
		req := order()
		req.SentAt, req.Labels = &timestamppb.Timestamp{Seconds: 1}, map[string]string{"try": "1"}
		require.NoError(t, r.send(charge, req, "k", "x-request-id", "first").err)
		require.Equal(t, "order-981", r.record("k").Reference)
		req.SentAt.Seconds, req.Labels["try"] = 2, "2"
		require.True(t, r.send(charge, req, "k").replayed())

		for _, a := range []answer{r.charge("k", "api-version", "2"), r.send(refund, req, "k"), r.send(charge, &paypb.ChargeRequest{Order: req.Order, Amount: 1}, "k")} {
			requireRefusal(t, a, codes.InvalidArgument, idemgrpc.ReasonKeyReused)
			require.Equal(t, "first", a.facts()["original_request_id"])
			require.NotContains(t, a.facts(), "reference")
		}
		req.Order = strings.Repeat("o", idem.MaxReferenceBytes+1)
		requireRefusal(t, r.send(charge, req, "l"), codes.InvalidArgument, idemgrpc.ReasonReferenceInvalid)
		deep := order()
		for range 100 {
			deep = &paypb.ChargeRequest{Parent: deep}
		}
		requireRefusal(t, r.send(charge, deep, "l"), codes.InvalidArgument, idemgrpc.ReasonRequestInvalid)
		r.requireRuns(1)
	})
}

func TestKeyOnly(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{KeyOnly: true, SafeToRerun: true})
		first := r.charge("k")
		requireSame(t, first.receipt, r.send(charge, &paypb.ChargeRequest{Amount: 1}, "k").receipt)
		requireRefusal(t, r.send(refund, order(), "k"), codes.AlreadyExists, idemgrpc.ReasonResultUnavailable)

		r.failWith(s.error(codes.Internal), nil)
		r.charge("unknown")
		requireRefusal(t, r.send(refund, order(), "unknown"), codes.Unknown, idemgrpc.ReasonOutcomeUnknown)
		r.requireRuns(2)
	})
}

// block makes the handler wait for release, and then fail if its context has ended.
func (r *rig) block() (started chan context.Context, release func()) {
	started, released := make(chan context.Context, 8), make(chan struct{})
	r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
		started <- ctx
		<-released
		return &paypb.Receipt{Id: "late"}, ctx.Err()
	})
	release = sync.OnceFunc(func() { close(released) })
	r.t.Cleanup(release)
	return started, release
}

func TestDuplicateInFlight(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{Wait: -1})
		started, _ := r.block()
		go r.charge("k")
		<-started
		a := r.charge("k")
		requireRefusal(t, a, codes.Unavailable, idemgrpc.ReasonInFlight)
		require.Equal(t, time.Second, a.status.Details()[1].(*errdetails.RetryInfo).RetryDelay.AsDuration())
	})
}

func TestClientCannotCutTheHandlerOff(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		outer := make(chan context.Context, 2)
		r := s.start(t, idemgrpc.Options{MaxRunTime: 2 * time.Hour, RequestID: func(ctx context.Context) string { outer <- ctx; return "" }})
		started, release := r.block()
		ctx, hangUp := context.WithTimeout(t.Context(), time.Hour)
		defer hangUp()
		go r.plain.call(ctx, charge, order(), idemgrpc.MetadataKey, "k")
		deadline, _ := (<-started).Deadline()
		clients, _ := ctx.Deadline()
		require.Greater(t, deadline.Sub(clients), 30*time.Minute)
		hangUp()
		<-(<-outer).Done()
		release()
		require.Equal(t, "late", r.charge("k").receipt.GetId())
		r.requireRuns(1)
	})
}

func TestClosedStoreRunsNothing(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		store := newStore(t, memstore.Options{})
		r := s.startOn(t, store, idemgrpc.Options{})
		require.NoError(t, store.Close())
		requireRefusal(t, r.charge("k"), codes.Unavailable, idemgrpc.ReasonStoreUnavailable)
		r.requireRuns(0)
	})
}

func TestInsideIdemhttpWithTheSameKey(t *testing.T) {
	store := newStore(t, memstore.Options{})
	r := &rig{stack: stacks[1], t: t, store: store}
	r.handle(func(context.Context, *paypb.ChargeRequest) (*paypb.Receipt, error) { return &paypb.Receipt{}, nil })
	inner, err := idemconnect.NewServerInterceptor(store, idemconnect.Options{Scope: func(context.Context) string { return merchant }})
	require.NoError(t, err)
	outer, err := idemhttp.New(store, idemhttp.Options{Scope: func(*http.Request) string { return merchant }})
	require.NoError(t, err)
	_, handler := paypbconnect.NewPaymentsHandler(connectService{r.run}, connect.WithInterceptors(inner))
	r.plain = r.dial(t, listenHTTP(t, outer(handler)), nil)
	require.NoError(t, errors.Join(r.charge("k").err, r.charge("k").err))
	r.requireRuns(1)
}

func TestMistakesInOptions(t *testing.T) {
	store := newStore(t, memstore.Options{})
	for name, opts := range map[string]idemgrpc.Options{
		"misspelled field":  {IgnoreFields: []string{"idemkv.pay.ChargeRequest.sentAt"}},
		"bare field":        {IgnoreFields: []string{"sent_at"}},
		"message for field": {IgnoreFields: []string{"idemkv.pay.ChargeRequest"}},
		"misspelled method": {Methods: []string{"/idemkv.pay.Payments/Chrage"}},
		"no slash":          {Methods: []string{charge[1:]}},
		"stream":            {Methods: []string{paypb.Payments_ChargeInParts_FullMethodName}},
		"two names in one":  {FingerprintMetadata: []string{"a, b"}},
		"nothing to ignore": {KeyOnly: true, IgnoreFields: []string{"idemkv.pay.ChargeRequest.sent_at"}},
		"two ways to rerun": {SafeToRerun: true, Reconcile: func(context.Context, idem.Record) (idem.Update, error) { return idem.Update{}, nil }},
		"resuming blindly":  {KeyOnly: true, Resume: true},
		"negative run time": {MaxRunTime: -1},
		"negative lease":    {Lease: -1},
	} {
		opts.Scope = merchantOf
		_, err := idemgrpc.ServerOptions(store, opts)
		require.ErrorIs(t, err, idem.ErrInvalid, name)
	}
	_, err := idemgrpc.ServerOptions(store, idemgrpc.Options{})
	require.ErrorIs(t, err, idem.ErrInvalid)
	_, err = idemgrpc.DialOptions(idemgrpc.ClientOptions{Methods: []string{"Charge"}})
	require.ErrorIs(t, err, idem.ErrInvalid)
}

func TestEachPackageCompilesOnlyItsLibrary(t *testing.T) {
	t.Parallel()
	for pkg, other := range map[string]string{".": "connectrpc.com", "./idemconnect": "google.golang.org/grpc"} {
		deps, err := exec.Command("go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		require.NotContains(t, string(deps), other)
		require.NotContains(t, string(deps), "pebble")
	}
}
