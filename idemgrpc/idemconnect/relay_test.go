package idemconnect_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

// denyAfter is a bank that denies a charge after it has called act.
func denyAfter(act func(context.Context), opts ...connect.HandlerOption) http.Handler {
	return connect.NewUnaryHandler(paypbconnect.PaymentsChargeProcedure,
		func(ctx context.Context, _ *connect.Request[paypb.ChargeRequest]) (*connect.Response[paypb.Receipt], error) {
			act(ctx)
			return nil, connect.NewError(connect.CodePermissionDenied, errors.New("the ledger is frozen"))
		}, opts...)
}

// A caller that took any of these answers for "nothing happened" would free its key, and charge again under a new one.
func TestACallerCountsWhatMayHaveActed(t *testing.T) {
	charge := func(ctx context.Context) {
		_, _ = idem.Step(ctx, idem.AttemptFrom(ctx), "charge", func(context.Context) (int, error) { return 1, nil })
	}
	stating := func(outcome idem.UpdateKind) func(context.Context) {
		return func(ctx context.Context) { charge(ctx); idemconnect.SetOutcome(ctx, outcome) }
	}
	store := must(memstore.New(memstore.Options{}))
	guard := connect.WithInterceptors(must(idemconnect.NewServerInterceptor(store, idemconnect.Options{Scope: func(context.Context) string { return "m" }})))
	middleware := must(idemhttp.New(store, idemhttp.Options{Scope: func(*http.Request) string { return "m" }}))

	for name, bank := range map[string]struct {
		http.Handler
		acts bool
	}{
		"nothing":   {denyAfter(func(context.Context) {}, guard), false},
		"a step":    {denyAfter(charge, guard), true},
		"a void":    {denyAfter(stating(idem.Void), guard), true},
		"a failure": {denyAfter(stating(idem.Fail), guard), true},
		"a plain 403": {middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			charge(r.Context())
			http.Error(w, "frozen", http.StatusForbidden)
		})), true},
		"behind idemhttp": {middleware(denyAfter(charge)), true},
	} {
		server := httptest.NewServer(bank)
		defer server.Close()
		callers := map[string]func(context.Context){"Transport": func(ctx context.Context) {
			req := must(http.NewRequestWithContext(ctx, http.MethodPost, server.URL+paypbconnect.PaymentsChargeProcedure, strings.NewReader("{}")))
			req.Header.Set("Content-Type", "application/json")
			resp, err := (&idemhttp.Transport{Base: server.Client().Transport}).RoundTrip(req)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
		}}
		for protocol, option := range map[string]connect.ClientOption{"Connect": connect.WithProtoJSON(), "gRPC": connect.WithGRPC()} {
			callers[protocol] = func(ctx context.Context) {
				require.Equal(t, connect.CodePermissionDenied, connect.CodeOf(callBank(ctx, server, option)))
			}
		}
		for caller, call := range callers {
			ctx := idem.WithoutKey(t.Context())
			call(ctx)
			assert.Equal(t, bank.acts, idem.AttemptFrom(ctx).MayHaveCalled(), "%s, called through %s", name, caller)
		}
	}
}

func callBank(ctx context.Context, bank *httptest.Server, option connect.ClientOption) error {
	keys := connect.WithInterceptors(must(idemconnect.NewClientInterceptor(idemconnect.ClientOptions{})))
	_, err := paypbconnect.NewPaymentsClient(bank.Client(), bank.URL, keys, option).Charge(ctx, connect.NewRequest(new(paypb.ChargeRequest)))
	return err
}

func TestASuccessThatCannotBeDecodedIsNoRefusal(t *testing.T) {
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write([]byte(`{"amount":"5.00 EUR"}`))
	}))
	defer bank.Close()
	ctx := idem.WithoutKey(t.Context())
	assert.Equal(t, connect.CodeInternal, connect.CodeOf(callBank(ctx, bank, connect.WithProtoJSON())))
	assert.True(t, idem.AttemptFrom(ctx).MayHaveCalled())
}
