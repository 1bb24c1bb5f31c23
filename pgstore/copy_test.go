package pgstore_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// onOneClock returns two stores, and what moves their clock.
func onOneClock(t *testing.T) (src, dst service, advance func(time.Duration)) {
	start, elapsed := time.Now(), new(atomic.Int64)
	opts := pgstore.Options{Now: func() time.Time { return start.Add(time.Duration(elapsed.Load())) }}
	return newService(t, opts), newService(t, opts), func(d time.Duration) { elapsed.Add(int64(d)) }
}

func (s service) copyFrom(src service, opts idem.CopyOptions) idem.CopyReport {
	s.t.Helper()
	report, err := idem.Copy(s.t.Context(), s, src, opts)
	require.NoError(s.t, err)
	return report
}

func (s service) fill(records int) {
	require.NoError(s.t, together(100, func(worker int) (err error) {
		for i := worker; i < records && err == nil; i += 100 {
			_, _, err = idemkv.Do(s.t.Context(), s, request(fmt.Sprint(i)), pay)
		}
		return err
	}))
}

func TestMarkWaitsForATransactionThatHasSettledARecord(t *testing.T) {
	t.Parallel()
	src, dst, advance := onOneClock(t)
	dst.copyFrom(src, idem.CopyOptions{Live: true}) // building the index would wait too
	src.serves("other")
	tx, err := src.pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(t.Context()) }() // for a test that fails before the commit
	_, err = src.UpdateTx(t.Context(), tx, src.acquire(request("slow")), complete)
	require.NoError(t, err)
	advance(10 * time.Second)

	impatient, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err = idem.Copy(impatient, dst, src, idem.CopyOptions{Live: true})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, tx.Commit(t.Context()))
	dst.copyFrom(src, idem.CopyOptions{})
	require.Equal(t, idemkv.StateCompleted, dst.state("slow"))
}

func TestCopyFollowsAServerClockThatWasSetBack(t *testing.T) {
	t.Parallel()
	src, dst, advance := onOneClock(t)
	src.fill(1100) // more than the sample that a pass compares first
	advance(2 * time.Hour)
	dst.copyFrom(src, idem.CopyOptions{Live: true})
	advance(-time.Hour)
	src.serves("second")
	require.EqualValues(t, 100, dst.copyFrom(src, idem.CopyOptions{}).Copied)
}

func TestCopyPagesByKeyAndByTimeAndNoticesAnEmptiedDestination(t *testing.T) {
	t.Parallel()
	src, dst, advance := onOneClock(t)
	const records = 4200 // more than a page, and all of one time
	src.fill(records)
	advance(time.Minute)
	require.EqualValues(t, records, dst.copyFrom(src, idem.CopyOptions{}).Copied)

	dst.exec("TRUNCATE " + dst.schema + ".idemkv_records")
	dst.serves("own")
	report := dst.copyFrom(src, idem.CopyOptions{Live: true})
	require.EqualValues(t, records, report.Copied)
	require.EqualValues(t, records, report.Same)
	require.Equal(t, 1, src.count("pg_indexes WHERE indexname = 'idemkv_records_changed' AND schemaname = '"+src.schema+"'"))
}

func TestCopyTellsAPromotedStandbyFromItsPrimary(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t)
	start, elapsed := time.Now(), new(atomic.Int64)
	opts := pgstore.Options{Schema: "branched", Now: func() time.Time { return start.Add(time.Duration(elapsed.Load())) }}
	first := newServiceOn(t, primary.Pool(t, 2), opts)
	first.fill(1100) // more than the sample that a pass compares first
	standby := primary.Standby(t)
	standby.Promote(t)
	primary.Exec(t, "ALTER SYSTEM RESET synchronous_standby_names")
	primary.Exec(t, "SELECT pg_reload_conf()")
	second := newServiceOn(t, standby.Pool(t, 2), opts)
	elapsed.Add(int64(time.Minute))
	second.serves("only on the standby")
	elapsed.Add(int64(time.Minute))

	dst := newService(t, pgstore.Options{Now: opts.Now})
	dst.copyFrom(first, idem.CopyOptions{})
	require.EqualValues(t, 100, dst.copyFrom(second, idem.CopyOptions{}).Copied)
}
