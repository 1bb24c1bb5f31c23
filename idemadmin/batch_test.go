package idemadmin_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestResolveMany(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	rec, _ := f.put("k", idemkv.Abandon)
	item := admin.BatchItem{Resolution: voiding(rec), ListedAt: time.Now()}
	send := func(dryRun bool) admin.ItemResult {
		answer, err := s.ResolveMany(t.Context(), admin.Batch{Resolutions: []admin.BatchItem{item}, DryRun: dryRun})
		require.NoError(t, err)
		return answer.Results[0]
	}
	before, _ := f.seen()
	_, err := s.ResolveMany(t.Context(), admin.Batch{Resolutions: []admin.BatchItem{item, item}})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	require.Equal(t, admin.StatusWouldResolve, send(true).Status)
	after, _ := f.seen()
	require.Equal(t, before, after)

	require.Equal(t, admin.StatusResolved, send(false).Status)
	require.Equal(t, admin.StatusAlready, send(false).Status)
	// A record that was completed this long ago would be gone too.
	item.ListedAt = item.ListedAt.Add(-2 * idemkv.DefaultRetention)
	require.Equal(t, "not-found", send(false).Code)
}
