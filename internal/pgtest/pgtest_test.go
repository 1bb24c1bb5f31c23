package pgtest_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/pgtest"
)

func TestCommitSurvivesCrash(t *testing.T) {
	server := pgtest.Start(t)
	server.Exec(t, "CREATE TABLE t AS SELECT 7 AS n")
	server.Crash()
	require.Error(t, server.Pool(t, 1).Ping(t.Context()))

	server.Resume(t)
	var n int
	require.NoError(t, server.Pool(t, 1).QueryRow(t.Context(), "SELECT n FROM t").Scan(&n))
	require.Equal(t, 7, n)
}
