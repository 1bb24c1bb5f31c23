package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/bench/peers/internal/report"
)

func chartOf(t *testing.T, peers ...report.Peer) (string, error) {
	t.Helper()
	results, chart := filepath.Join(t.TempDir(), "results.json"), filepath.Join(t.TempDir(), "chart.svg")
	require.NoError(t, (&report.Report{Peers: peers}).Save(results))
	if err := run([]string{results, chart}); err != nil {
		return "", err
	}
	svg, err := os.ReadFile(chart)
	return string(svg), err
}

func peerWith(id report.Identity, figure string, value float64) report.Peer {
	return report.Peer{Identity: id, Figures: []report.Figure{{Name: figure, Unit: report.BytesPerKey, Value: value}}}
}

func TestChartShowsEveryPeerAndFigure(t *testing.T) {
	svg, err := chartOf(t,
		peerWith(report.Identity{Name: "first", Durable: true}, "disk", 1234.4),
		peerWith(report.Identity{Name: "second", HTTP: true}, "disk", 0))
	require.NoError(t, err)
	for _, text := range []string{"first", "second (HTTP, not durable)", "disk (bytes/key, lower is better)", "1,234", "0"} {
		require.Contains(t, svg, ">"+text+"<")
	}
}

func TestChartRefusesResultsThatCannotBeCompared(t *testing.T) {
	_, err := chartOf(t)
	require.ErrorContains(t, err, "no figures")
	_, err = chartOf(t, peerWith(report.Identity{}, "disk", 1), peerWith(report.Identity{}, "memory", 1))
	require.ErrorContains(t, err, "different figures")
}
