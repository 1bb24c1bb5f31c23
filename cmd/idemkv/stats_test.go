package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestStatsNamesScopes(t *testing.T) {
	const odd, shown = "\xff\x1b[2J\n", `"\xff\x1b[2J\n"`
	dir := t.TempDir()
	engine := openEngine(t, dir, idemkv.Options{})
	for key, u := range map[string]idemkv.Update{
		"a": {Kind: idemkv.Complete, Result: idemkv.Result{Body: make([]byte, 100)}},
		"b": {Kind: idemkv.Abandon},
	} {
		req := idemkv.Request{Scope: odd, Key: key, Fingerprint: idemkv.KeyOnly}
		claim, err := engine.Claim(t.Context(), req)
		require.NoError(t, err)
		_, err = engine.Update(t.Context(), claim.Token, u)
		require.NoError(t, err)
		_, err = engine.Claim(t.Context(), req)
		require.Error(t, err)
	}
	only := func(n uint64) *admin.Ranking {
		return &admin.Ranking{Top: []admin.ScopeCount{{Scope: odd, AtLeast: n, AtMost: n}}, Total: n}
	}

	service := serve(t, adminHandler(t, engine))
	stats := decode[admin.Stats](service, "stats")
	require.Equal(t, only(1), stats.Recent.Replays)
	require.Equal(t, only(1), stats.Recent.UnknownOutcomes)
	require.Equal(t, only(107), stats.Recent.StoredBytes)
	require.Equal(t, only(1), stats.IndeterminateByScope)
	require.Contains(t, service.ok("stats"), "Conflicts: 0\n\nReplays: 1\n  1  "+shown+"\n")
	require.Equal(t, only(114), decode[admin.Stats](service, "stats", "--scan").BytesByScope)

	require.NoError(t, engine.Close())
	stopped := newShell(t, "IDEMKV_STORE="+dir)
	text := stopped.ok("stats")
	require.Contains(t, text, "indeterminate now: 1\n  1  "+shown+"\n")
	require.NotContains(t, text, "Replays", "this process has counted none")
	require.NotContains(t, stopped.ok("stats", "--json"), "topScopes")
	require.Nil(t, decode[gauges](stopped, "stats").BytesByScope)
	require.Equal(t, only(114), decode[gauges](stopped, "stats", "--scan").BytesByScope)
}

func TestRankingsShowWhatIsUncertain(t *testing.T) {
	var text strings.Builder
	writeRanking(&text, "Replays", &admin.Ranking{
		Top: []admin.ScopeCount{{Scope: "s", AtLeast: 900, AtMost: 1100}}, OthersAtMost: 70, Total: 2000, Sampled: true,
	}, formatCount)
	writeRanking(&text, "Conflicts", nil, formatCount)
	require.Equal(t, `
Replays: about 2,000, from a sample
  900 to 1,100  s
  No other scope has more than 70.

Conflicts: not ranked by this service
`, text.String())
}
