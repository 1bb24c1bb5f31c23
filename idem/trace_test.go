package idem_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
)

func TestAPhaseWithoutATraceAllocatesNothing(t *testing.T) {
	require.Zero(t, testing.AllocsPerRun(100, func() { idem.StartPhase(t.Context(), idem.PhaseSync).Stop() }))
}

// BenchmarkPhaseWithoutATrace is what each write pays, with a context as deep as that of an HTTP request.
func BenchmarkPhaseWithoutATrace(b *testing.B) {
	type key int
	ctx := b.Context()
	for i := range 5 {
		ctx = context.WithValue(ctx, key(i), i)
	}
	for b.Loop() {
		idem.StartPhase(ctx, idem.PhaseSync).Stop()
	}
}
