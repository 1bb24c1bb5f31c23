package main

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

func TestCreditsEachEventOnce(t *testing.T) {
	var out strings.Builder
	l := newLedger()
	require.NoError(t, run(t.Context(), &out, l))

	want := make(map[string]int)
	for i := range events {
		want[fmt.Sprintf("evt_%d", i)] = 1
	}
	delete(want, "evt_8") // rejected
	require.Equal(t, want, l.credits)
	require.Contains(t, out.String(), "dead-lettered: 3\n", "both copies of evt_9, and the reused ID")
	require.Contains(t, out.String(), "events\nto reconcile: evt_9\n")
}

func TestCopyInOneBatchOutlivesARelease(t *testing.T) {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	defer store.Close()
	m, l := message{"billing", "evt_7", nil}, newLedger()

	require.Equal(t, []disposition{redeliver, redeliver}, consume(t.Context(), store, []message{m, m}, l.credit))
	require.Equal(t, []disposition{acknowledge, redeliver}, consume(t.Context(), store, []message{m, m}, l.credit))
	require.Equal(t, []disposition{acknowledge}, consume(t.Context(), store, []message{m}, l.credit))
	require.Equal(t, map[string]int{"evt_7": 1}, l.credits)
}

func TestLostOutcomeIsNeitherAcknowledgedNorRunAgain(t *testing.T) {
	dir, batch, runs := t.TempDir(), []message{{"billing", "evt_1", nil}}, 0
	for range 2 {
		store, err := idemkv.Open(dir, idemkv.Options{})
		require.NoError(t, err)
		got := consume(t.Context(), store, batch, func(context.Context, message) error {
			runs++
			return store.Close()
		})
		require.Equal(t, []disposition{redeliver}, got)
		require.NoError(t, store.Close())
	}
	require.Equal(t, 1, runs)
}
