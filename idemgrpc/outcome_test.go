package idemgrpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

const (
	free      = idem.StateFree
	completed = idem.StateCompleted
	failed    = idem.StateFailed
	unknown   = idem.StateIndeterminate
)

// codeStates has each error's state normally, and once something may have acted. The rest are unknown.
var codeStates = map[codes.Code][2]idem.State{
	codes.InvalidArgument:    {failed, failed},
	codes.FailedPrecondition: {failed, failed},
	codes.OutOfRange:         {failed, failed},
	codes.NotFound:           {failed, unknown},
	codes.AlreadyExists:      {failed, unknown},
	codes.PermissionDenied:   {free, unknown},
	codes.Unauthenticated:    {free, unknown},
}

func checkpoint(ctx context.Context) { _ = idem.AttemptFrom(ctx).Checkpoint(ctx, []byte("sent")) }
func countCall(ctx context.Context)  { idem.AttemptFrom(ctx).CountCall(1) }

func TestOutcomeOfEachCode(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
			for i, before := range []func(context.Context){nil, countCall, checkpoint} {
				want := unknown
				if states, ok := codeStates[code]; ok {
					want = states[min(i, 1)]
				}
				key := fmt.Sprint(code, "-", i)
				r.runs.Store(0)
				r.failWith(s.error(code), before)
				require.Equal(t, code, r.charge(key).code())
				r.requireState(key, want)
				retry := r.charge(key)
				require.Equal(t, want == failed, retry.replayed())
				require.Equal(t, want == unknown, retry.reason() == idemgrpc.ReasonOutcomeUnknown)
				require.Equal(t, want == free, r.runs.Load() == 2)
			}
		}
	})
}

func TestCodesMeanTheSameInIdemhttp(t *testing.T) {
	store := newStore(t, memstore.Options{})
	guard, err := idemhttp.New(store, idemhttp.Options{Scope: func(*http.Request) string { return merchant }})
	require.NoError(t, err)
	addr := listenHTTP(t, guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Grpc-Status", r.Header.Get(idemhttp.HeaderKey))
	})))
	states := map[idem.UpdateKind]idem.State{idem.Complete: completed, idem.Fail: failed, idem.Release: free, idem.Abandon: unknown}
	for code := codes.OK; code <= codes.Unauthenticated; code++ {
		key := fmt.Sprint(int(code))
		require.NoError(t, post(t.Context(), addr, key))
		(&rig{t: t, store: store}).requireState(key, states[idemgrpc.DefaultOutcome(code)])
	}
}

func post(ctx context.Context, addr, key string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr, nil)
	if err != nil {
		return err
	}
	req.Header.Set(idemhttp.HeaderKey, key)
	resp, err := (&idemhttp.Transport{}).RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestWhatElseDecidesTheOutcome(t *testing.T) {
	bank := listenHTTP(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	onEachStack(t, func(t *testing.T, s stack) {
		denied, invalid, internal := s.error(codes.PermissionDenied), s.error(codes.InvalidArgument), s.error(codes.Internal)
		later := s.error(codes.FailedPrecondition, &errdetails.RetryInfo{})
		custom := idemgrpc.Options{Outcome: func(codes.Code) idem.UpdateKind { return idem.Release }}
		type fn = func(context.Context, *idem.Attempt) error
		after := func(before func(context.Context), err error) fn {
			return func(ctx context.Context, _ *idem.Attempt) error { before(ctx); return err }
		}
		stating := func(kind idem.UpdateKind) func(context.Context) {
			return func(ctx context.Context) { countCall(ctx); idemgrpc.SetOutcome(ctx, kind) }
		}
		nothing := func(context.Context) {}
		for _, c := range []struct {
			name    string
			opts    idemgrpc.Options
			handler fn
			code    codes.Code
			want    idem.State
		}{
			{name: "plain error", handler: after(nothing, errors.New("oops")), code: codes.Unknown, want: unknown},
			{name: "deadline", handler: after(nothing, context.DeadlineExceeded), code: codes.DeadlineExceeded, want: unknown},
			{name: "panic", handler: func(context.Context, *idem.Attempt) error { panic("oops") }, code: codes.Internal, want: unknown},
			{"cut off", idemgrpc.Options{MaxRunTime: time.Nanosecond}, after(func(ctx context.Context) { <-ctx.Done() }, denied), 0, unknown},
			{name: "RetryInfo", handler: after(nothing, later), want: free},
			{name: "RetryInfo after a call", handler: after(countCall, later), want: unknown},
			{name: "after idemhttp.Transport", handler: after(func(ctx context.Context) { _ = post(ctx, bank, "up") }, denied), want: unknown},
			{name: "relayed reuse of a key", want: unknown, handler: after(countCall,
				s.error(codes.InvalidArgument, &errdetails.ErrorInfo{Domain: idemgrpc.ErrorDomain, Reason: string(idemgrpc.ReasonKeyReused)}))},
			{"Options.Outcome", custom, after(nothing, internal), codes.Internal, free},
			{"Options.Outcome after a call", custom, after(countCall, internal), codes.Internal, unknown},
			{name: "stated Release", handler: after(stating(idem.Release), internal), want: free},
			{name: "stated Fail", handler: after(stating(idem.Fail), internal), want: failed},
			{name: "stated Complete", handler: after(stating(idem.Complete), internal), want: completed},
			{name: "stated Abandon", handler: after(stating(idem.Abandon), nil), want: unknown},
			{name: "returned Release", handler: func(_ context.Context, a *idem.Attempt) error { return a.Release(invalid) }, code: codes.InvalidArgument, want: free},
			{name: "returned Fail", handler: func(_ context.Context, a *idem.Attempt) error { return a.Fail(internal) }, code: codes.Internal, want: failed},
			{name: "returned Fail without a code", handler: func(_ context.Context, a *idem.Attempt) error { return a.Fail(nil) }, code: codes.FailedPrecondition, want: failed},
			{name: "returned Void", handler: func(ctx context.Context, a *idem.Attempt) error { checkpoint(ctx); return a.Void(internal) }, want: free},
			{name: "another attempt's Fail", handler: after(nothing, new(idem.Judge).Verdict(idem.Fail, invalid)), code: codes.Unknown, want: unknown},
			{name: "another attempt's Release", handler: after(nothing, new(idem.Judge).Verdict(idem.Release, denied)), want: unknown},
			{name: "joined Release", handler: func(_ context.Context, a *idem.Attempt) error { return errors.Join(a.Release(denied), internal) }, want: unknown},
		} {
			t.Run(c.name, func(t *testing.T) {
				r := s.start(t, c.opts)
				r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
					return &paypb.Receipt{}, c.handler(ctx, idem.AttemptFrom(ctx))
				})
				first := r.charge("k")
				r.requireState("k", c.want)
				if c.code != 0 {
					require.Equal(t, c.code, first.code())
				}
				if c.want.Settled() {
					requireSame(t, first.status.Proto(), r.charge("k").status.Proto())
					require.NotContains(t, first.status.Message(), "rpc error")
				}
			})
		}
	})
}

func TestSuccessThatCannotBeKeptHoldsItsKey(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		for name, receipt := range map[string]*paypb.Receipt{"too large": {Id: "secret", Document: make([]byte, 2048)}, "not UTF-8": {Id: "secret\xff"}} {
			var log bytes.Buffer
			r := s.startOn(t, newStore(t, memstore.Options{MaxResultBytes: 1024}), idemgrpc.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
			r.handle(func(context.Context, *paypb.ChargeRequest) (*paypb.Receipt, error) { return receipt, nil })
			if first := r.charge("secret"); name == "too large" {
				requireSame(t, receipt, first.receipt)
				require.Equal(t, "false", first.mark(idemgrpc.MetadataStored))
			}
			r.requireState("secret", completed)
			requireRefusal(t, r.charge("secret"), codes.AlreadyExists, idemgrpc.ReasonResultUnavailable)
			r.requireRuns(1)
			require.EqualValues(t, 2, r.returned.Load())
			require.Contains(t, log.String(), "outcome not stored")
			require.NotContains(t, log.String(), "secret")
		}
	})
}

func TestFailureThatCannotBeKeptHoldsItsKey(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		var log bytes.Buffer
		r := s.startOn(t, newStore(t, memstore.Options{MaxResultBytes: 8}), idemgrpc.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
			return nil, idem.AttemptFrom(ctx).Fail(s.error(codes.OutOfRange))
		})
		require.Equal(t, "false", r.charge("k").mark(idemgrpc.MetadataStored))
		requireRefusal(t, r.charge("k"), codes.FailedPrecondition, idemgrpc.ReasonResultUnavailable)
		require.EqualValues(t, 2, r.returned.Load())
		require.NotContains(t, log.String(), "from the handler")
	})
}

func TestReconcileAndRerun(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		found := &paypb.Receipt{Id: "found"}
		reconcile := func(context.Context, idem.Record) (idem.Update, error) {
			res, err := idemgrpc.Response{Message: found}.Result()
			return idem.Update{Kind: idem.Complete, Result: res}, err
		}
		retry := func(opts idemgrpc.Options) (*rig, answer) {
			r := s.start(t, opts)
			r.failWith(s.error(codes.Unavailable), nil)
			r.charge("k")
			r.failWith(s.error(codes.NotFound), nil)
			return r, r.charge("k")
		}
		_, a := retry(idemgrpc.Options{Reconcile: reconcile})
		requireRefusal(t, a, codes.Unknown, idemgrpc.ReasonOutcomeUnknown)

		r, a := retry(idemgrpc.Options{Reconcile: reconcile, ReconcileAfter: -1})
		requireSame(t, found, a.receipt)
		r.requireRuns(1)

		r, _ = retry(idemgrpc.Options{SafeToRerun: true})
		r.requireRuns(2)
		r.requireState("k", unknown) // the earlier attempt may have acted
	})
}

func TestSteps(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{Resume: true})
		var debits atomic.Int32
		r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
			n, err := idem.Step(ctx, idem.AttemptFrom(ctx), "debit", func(context.Context) (int32, error) { return debits.Add(1), nil })
			if assert.NoError(t, err) && r.runs.Load() == 1 {
				err = s.error(codes.Unauthenticated)
			}
			return &paypb.Receipt{Amount: int64(n)}, err
		})
		r.charge("k")
		require.EqualValues(t, 1, r.charge("k").receipt.GetAmount())
		require.EqualValues(t, 2, r.plain.call(t.Context(), charge, order()).receipt.GetAmount(), "without a key")

		for i, final := range []error{nil, s.error(codes.InvalidArgument), s.error(codes.PermissionDenied)} {
			r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
				_, _ = idem.Step(ctx, idem.AttemptFrom(ctx), "debit", func(context.Context) (int, error) { return 0, context.DeadlineExceeded })
				return &paypb.Receipt{}, final
			})
			requireRefusal(t, r.charge(fmt.Sprint(i)), codes.Unknown, idemgrpc.ReasonOutcomeUnknown)
			r.requireState(fmt.Sprint(i), unknown)
		}
	})
}

func TestWhatIsNotResumed(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		step := func(outcome func(*idem.Attempt) error) func(context.Context) {
			return func(ctx context.Context) {
				a := idem.AttemptFrom(ctx)
				_, _ = idem.Step(ctx, a, "debit", func(context.Context) (int, error) { return 0, outcome(a) })
			}
		}
		runsOnce := func(opts idemgrpc.Options, code codes.Code, before func(context.Context), want idem.State) {
			t.Helper()
			r := s.start(t, opts)
			r.failWith(s.error(code), before)
			r.charge("k")
			r.charge("k")
			r.requireRuns(1)
			r.requireState("k", want)
		}
		runsOnce(idemgrpc.Options{Resume: true}, codes.Internal, nil, unknown) // a handler without steps
		runsOnce(idemgrpc.Options{Resume: true}, codes.NotFound, step(func(a *idem.Attempt) error { return a.Fail(nil) }), failed)
		runsOnce(idemgrpc.Options{SafeToRerun: true}, codes.Internal, step(func(*idem.Attempt) error { return context.Canceled }), unknown)
	})
}

func TestHandlerSettlesByItsToken(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
			receipt := &paypb.Receipt{Id: "own"}
			res, _ := idemgrpc.Response{Message: receipt}.Result()
			_, err := r.store.Update(ctx, idem.AttemptFrom(ctx).Token(), idem.Update{Kind: idem.Complete, Result: res})
			s.setMetadata(ctx, map[string][]string{"later": {"1"}}, nil) // so that the interceptor's result differs
			return receipt, err
		})
		first := r.charge("k")
		require.NoError(t, first.err)
		require.Empty(t, first.mark(idemgrpc.MetadataStored))
		requireSame(t, first.receipt, r.charge("k").receipt)
	})
}

// The lost result may have been a failure after a completed step, which its code does not show.
func TestAnUnavailableResultCountsAsHavingActed(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		r.failWith(s.error(codes.FailedPrecondition), nil)
		r.charge("k")
		c := s.dial(t, r.addr, &idemgrpc.ClientOptions{})
		retry := func() (answer, bool) {
			ctx := idem.WithoutKey(t.Context())
			a := c.call(ctx, paypb.Payments_Charge_FullMethodName, order(), idemgrpc.MetadataKey, "k")
			return a, idem.AttemptFrom(ctx).MayHaveCalled()
		}
		a, acted := retry()
		require.True(t, a.replayed())
		require.False(t, acted)

		_, err := r.store.(idem.Operable).Erase(t.Context(), merchant, "k", "asked")
		require.NoError(t, err)
		a, acted = retry()
		require.Equal(t, codes.FailedPrecondition, a.code())
		require.Equal(t, idemgrpc.ReasonResultUnavailable, a.reason())
		require.True(t, acted)
	})
}
