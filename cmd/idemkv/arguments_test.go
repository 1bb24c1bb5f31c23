package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTimesAsPeopleTypeThem(t *testing.T) {
	want := time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	for _, text := range []string{
		"2026-03-01T00:00:00Z", "2026-03-01t00:00:00.000z", "2026-03-01 01:00:00+01", "2026-02-28 19:00 -0500",
		"2026-03-01 05:30:00 +05:30", "2026-03-01 00:00:00 UTC", " 2026-03-01 00:00 ", "2026-03-01",
	} {
		var m moment
		require.NoError(t, m.UnmarshalText([]byte(text)), text)
		require.True(t, want.Equal(m.at), text)
	}
	for _, text := range []string{"", "01/03/2026", "2026-02-30", "2026-03-01 00:00 CET", "-2h", "5", "yesterday"} {
		require.ErrorIs(t, new(moment).UnmarshalText([]byte(text)), errMoment, text)
	}
	age, ok := parseAge("7d")
	require.True(t, ok)
	require.Equal(t, 168*time.Hour, age)
}

func TestBadArgumentsNameTheCause(t *testing.T) {
	require.Contains(t, newShell(t).exits(exitUsage, "stats").stderr, "--store")
	sh := newShell(t, "IDEMKV_STORE=store")
	for want, args := range map[string][]string{
		"--reference: is empty":     {"find", "--reference", ""},
		"--since: must be":          {"find", "--since", "01/03/2026"},
		"--state: must be":          {"find", "--state", "done"},
		"whole Go string":           {"get", "--quoted", scope, `"a`},
		"did you mean":              {"resolv"},
		`\x1b`:                      {"stats", "--\x1b[2J"},
		"postgres:// or mongodb://": {"stats", "-s", "redis://"},
	} {
		require.Contains(t, sh.exits(exitUsage, args...).stderr, want)
	}
}
