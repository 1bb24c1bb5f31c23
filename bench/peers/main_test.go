package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/bench/peers/internal/report"
)

func TestMain(m *testing.M) {
	if os.Getenv(orderVariable) != "" {
		main()
		return
	}
	m.Run()
}

func TestRunPrintsATableAndWritesTheResults(t *testing.T) {
	out := filepath.Join(t.TempDir(), "results.json")
	var table strings.Builder
	require.NoError(t, run([]string{"-quick", "-keys", "3000", "-peers", "idemkv,fiber", "-out", out}, &table))
	require.Contains(t, table.String(), "| idemkv | Fiber (HTTP, not durable) |")

	r, err := report.Load(out)
	require.NoError(t, err)
	require.Equal(t, 3000, r.Sizes.Keys)
	require.Equal(t, table.String(), r.Markdown())
}

func TestRoundsGiveTheMedianOfEachFigure(t *testing.T) {
	round := func(a, b float64) report.Peer { return report.Peer{Figures: []report.Figure{{Value: a}, {Value: b}}} }
	require.Equal(t, round(2, 30), report.Median([]report.Peer{round(9, 30), round(1, 40), round(2, 10)}))
	require.Equal(t, round(5, 35), report.Median([]report.Peer{round(9, 30), round(1, 40)}))
}

func TestRunRefusesBadArguments(t *testing.T) {
	require.ErrorContains(t, run([]string{"-peers", "idemkv,redsi"}, io.Discard), `"redsi" is not one of`)
	require.ErrorContains(t, run([]string{"-keys", "-1"}, io.Discard), "must be positive")
	require.ErrorContains(t, run([]string{"quick"}, io.Discard), "not a flag")
}
