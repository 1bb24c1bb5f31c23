package idemhttp_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// A quarantinedStore answers for every key as an engine does for a quarantined one.
type quarantinedStore struct {
	idemkv.Store
	t *testing.T
}

func (quarantinedStore) Get(_ context.Context, scope, key string) (idemkv.Record, error) {
	rec := idemkv.Record{Scope: scope, Key: key, Operation: "POST /loans", State: idemkv.StateQuarantined, Quarantined: true}
	return rec, fmt.Errorf("%w: %w", idemkv.ErrUnavailable, idemkv.ErrQuarantined)
}

func (s quarantinedStore) Claim(ctx context.Context, req idemkv.Request) (idemkv.Claim, error) {
	assert.False(s.t, req.TakeOver)
	rec, err := s.Get(ctx, req.Scope, req.Key)
	return idemkv.Claim{Record: rec}, err
}

func TestAQuarantinedKeyHasAnUnknownOutcome(t *testing.T) {
	g, store := newRig(t, 1), quarantinedStore{t: t}
	reconcile := func(context.Context, idemkv.Record) (idemkv.Update, error) {
		t.Error("Reconcile ran")
		return idemkv.Update{}, nil
	}
	for _, opts := range []idemhttp.Options{{}, {SafeToRerun: true}, {Reconcile: reconcile, ReconcileAfter: time.Nanosecond}} {
		opts.Scope = scopeOf
		middleware, err := idemhttp.New(store, opts)
		require.NoError(t, err)
		g.listen(middleware(http.HandlerFunc(g.numbered)))
		got := g.post("key")
		g.wantProblem(got, http.StatusConflict, idemhttp.CodeOutcomeUnknown)
		assert.Contains(t, got.body, "do not send it under a new key")
	}
	g.serveLookup(store)
	assert.Equal(t, idemkv.StateIndeterminate, g.wantFound(g.ask("key=key", nil)).Requests[0].State)
}
