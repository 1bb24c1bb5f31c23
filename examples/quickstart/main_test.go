package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestChargesOnceAndLeavesNoFiles(t *testing.T) {
	tmp := t.TempDir()
	t.Setenv("TMPDIR", tmp)
	var out strings.Builder
	var b bank
	require.NoError(t, run(t.Context(), &out, &b))

	require.EqualValues(t, 1, b.charges.Load())
	require.Equal(t, `8 duplicates at once:  1 ran, 7 got its receipt
a later retry:         receipt ch_1, replayed: true
another amount:        idemkv: key was used for a different request
a retry after restart: receipt ch_1, replayed: true
charges at the bank:   1
`, out.String())
	left, err := os.ReadDir(tmp)
	require.NoError(t, err)
	require.Empty(t, left)
}
