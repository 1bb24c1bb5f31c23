package pgstore

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

func TestHostPatienceChangesNothingElseInAConnectionString(t *testing.T) {
	for _, given := range []string{
		"postgres://a,b/db", "postgres://a,b/db?", "postgresql://a,b/db?sslmode=disable", "postgres://u:pa?ss@a,b/db",
		"host=a,b password=secret&", "host=a,b user=x password=", "host=a,b dbname=db ",
	} {
		before, err := pgx.ParseConfig(given)
		require.NoError(t, err, given)
		after, err := pgx.ParseConfig(withHostPatience(given))
		require.NoError(t, err, given)
		require.Equal(t, hostPatience, after.ConnectTimeout, given)
		require.Equal(t, []string{before.Host, before.User, before.Password, before.Database}, []string{after.Host, after.User, after.Password, after.Database})
		require.Equal(t, before.RuntimeParams, after.RuntimeParams, given)
	}
	for _, kept := range []string{"postgres://a/db", "postgres://a,b/db?connect_timeout=9"} {
		require.Equal(t, kept, withHostPatience(kept))
	}
}
