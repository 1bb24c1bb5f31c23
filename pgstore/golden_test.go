package pgstore_test

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

var writeGolden = flag.Bool("write-golden", false, "write the dump of a new schema version; never rewrite a released one")

const goldenSchema = "golden"

var (
	goldenTime    = time.Unix(1_900_000_000, 123_456_000)
	goldenOptions = pgstore.Options{Schema: goldenSchema, Now: func() time.Time { return goldenTime }}
)

// fillGolden writes a record of each kind, and returns them.
func fillGolden(s service) (records []idemkv.Record) {
	for i, u := range []idemkv.Update{
		{Kind: idemkv.Renew, Checkpoint: []byte("sent\x00")},
		{Kind: idemkv.Complete, Result: idemkv.Result{Type: "text/plain", Body: []byte("paid\xff")}},
		{Kind: idemkv.Fail, NoResult: true},
		{Kind: idemkv.Abandon, Reference: "order-2"},
	} {
		req := request(fmt.Sprint("key\x00\xff", i))
		req.RequestID, req.Reference, req.Lease, req.Retention, req.TakeOver = "first", "order-1", time.Minute, time.Hour, true
		require.NoError(s.t, s.Abandon(s.t.Context(), s.acquire(req)))
		req.RequestID = "second"
		rec, err := s.Update(s.t.Context(), s.acquire(req), u)
		require.NoError(s.t, err)
		records = append(records, rec)
	}
	return records
}

func definitions(dump string) (lines []string) {
	for line := range strings.Lines(dump) {
		if !strings.HasPrefix(line, "INSERT") {
			lines = append(lines, line)
		}
	}
	return lines
}

// A dump of each version must open, hold what this release would write, and
// end up with the tables that this release would create.
func TestGoldenDumps(t *testing.T) {
	server := pgtest.Shared(t)
	versions, err := pgstore.Migrations("")
	require.NoError(t, err)
	fresh := newService(t, goldenOptions)
	want, dump := fillGolden(fresh), server.Dump(t, goldenSchema)
	require.NoError(t, fresh.Close())
	server.Exec(t, "DROP SCHEMA golden CASCADE")
	if *writeGolden {
		require.NoError(t, os.WriteFile(fmt.Sprintf("testdata/v%d.sql", len(versions)), []byte(dump), 0o644))
	}

	for version := range versions {
		sql, err := os.ReadFile(fmt.Sprintf("testdata/v%d.sql", version+1))
		require.NoError(t, err)
		server.Exec(t, string(sql))
		s := newService(t, goldenOptions)
		require.Equal(t, definitions(dump), definitions(server.Dump(t, goldenSchema)))
		for _, rec := range want {
			got, err := s.Get(t.Context(), rec.Scope, rec.Key)
			require.NoError(t, err)
			require.Equal(t, rec, got)
		}

		req := request(want[3].Key)
		req.TakeOver = true
		settled, err := s.Update(t.Context(), s.acquire(req), complete)
		require.NoError(t, err)
		require.Equal(t, goldenTime.Add(time.Hour), settled.ExpiresAt)
		require.NoError(t, s.Close())
		server.Exec(t, "DROP SCHEMA golden CASCADE")
	}
}
