package idemkv

import (
	"bytes"
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/storetime"
)

const year = 365 * 24 * time.Hour

// A machine is a fixture on the default clock, whose system clocks a test can move.
type machine struct {
	*fixture
	step, uptime, boots atomic.Int64
}

func newMachine(t *testing.T) *machine {
	m := new(machine)
	opts := small(Options{FS: vfs.NewMem()})
	opts.tuning.system = storetime.System{
		Wall: func(now time.Time) int64 { return now.UnixNano() + m.step.Load() },
		Uptime: func() (string, time.Duration) {
			return strconv.Itoa(int(m.boots.Load())), time.Since(epoch) + time.Duration(m.uptime.Load())
		},
	}
	m.fixture = &fixture{t: t, path: "store", given: opts}
	m.start()
	t.Cleanup(func() { _ = m.Close() })
	return m
}

func (m *machine) wall() time.Time             { return time.Now().Round(0).Add(time.Duration(m.step.Load())) }
func (m *machine) stepWall(step time.Duration) { m.step.Add(int64(step)) }

// whileClosed restarts the store after time has really passed and the wall clock has stepped.
func (m *machine) whileClosed(passed, step time.Duration) {
	require.NoError(m.t, m.Close())
	m.uptime.Add(int64(passed))
	m.stepWall(passed + step)
	m.start()
}

func (m *machine) record(key string) Record {
	m.t.Helper()
	rec, err := m.Get(ctx, "merchant", key)
	require.NoError(m.t, err)
	return rec
}

// near allows for a slow test, and is far less than any step.
func near(t *testing.T, want, got time.Time) {
	t.Helper()
	assert.WithinDuration(t, want, got, 10*time.Minute)
}

func TestWallClockStepsNeitherExpireNorRevive(t *testing.T) {
	m := newMachine(t)
	m.put("before", 0)
	m.stepWall(2 * DefaultRetention)
	m.put("after", 0)
	for _, step := range []time.Duration{0, year, -2 * year, year} {
		m.whileClosed(0, step)
		m.tick()
		m.requireReplay("before")
		m.requireReplay("after")
	}

	m.whileClosed(DefaultRetention+time.Minute, 0)
	assert.Equal(t, StateFree, m.state("after"), "time that really passes does count")
	m.whileClosed(0, -DefaultRetention)
	assert.Equal(t, StateFree, m.state("after"))
}

func TestWallClockIsBelievedOnlyBrieflyAfterAReboot(t *testing.T) {
	m := newMachine(t)
	m.put("day", 0)
	m.acquire(request("killed"))
	m.boots.Add(1)
	m.whileClosed(0, year)
	m.requireReplay("day")
	assert.Equal(t, StateIndeterminate, m.state("killed"))
	near(t, m.wall().Add(DefaultRetention-storetime.MaxBlindDowntime), m.record("day").ExpiresAt)
}

func TestWallClockStepsDoNotEndTheQuietPeriod(t *testing.T) {
	m := newMachine(t)
	require.NoError(t, m.Abandon(ctx, m.acquire(request("k"))))
	listed := m.record("k")
	void := func(context.Context, Record) (Update, error) { return Update{Kind: Void}, nil }
	for _, move := range []func(){func() { m.stepWall(time.Hour) }, m.reopen, func() { m.whileClosed(0, time.Hour) }} {
		move()
		report, err := Reconcile(ctx, m, nil, void, QuietPeriod(30*time.Minute))
		require.NoError(t, err)
		assert.Equal(t, Reconciliation{Skipped: 1}, report)
	}

	m.whileClosed(time.Hour, 0)
	m.stepWall(-year)
	assert.Equal(t, listed.AttemptID(), m.record("k").AttemptID())
	_, err := Resolve(ctx, m, m.record("k"), void, QuietPeriod(30*time.Minute))
	assert.NoError(t, err)
}

func TestTimesThatLeaveTheStoreAreWallTimes(t *testing.T) {
	m := newMachine(t)
	before := m.wall()
	m.put("before", 0)
	m.stepWall(8 * time.Hour)

	claim, err := m.Claim(ctx, request("after"))
	require.NoError(t, err)
	updated, err := m.Update(ctx, claim.Token, Update{Kind: Complete})
	require.NoError(t, err)
	erased, err := m.Erase(ctx, "merchant", "after", "")
	require.NoError(t, err)
	batched := m.ClaimBatch(ctx, []Request{request("batched")})[0]
	settled := m.UpdateBatch(ctx, []TokenUpdate{{Token: batched.Token, Update: Update{Kind: Fail}}})[0]
	for _, rec := range []Record{claim.Record, updated, erased, batched.Record, settled.Record} {
		near(t, m.wall(), rec.CreatedAt)
		near(t, m.wall(), rec.UpdatedAt)
	}
	require.NoError(t, m.Compact(ctx)) // so that Find has sealed segments to skip
	for range 2 {
		near(t, before, m.record("before").CreatedAt)
		near(t, m.wall().Add(DefaultRetention), m.record("before").ExpiresAt)
		assert.ElementsMatch(t, []string{"after", "batched"}, m.keys(m.Find(ctx, Query{Since: m.wall().Add(-6 * time.Hour)})))
		assert.Equal(t, []string{"before"}, m.keys(m.Find(ctx, Query{Until: m.wall().Add(-6 * time.Hour)})))
		m.reopen()
	}

	var backup bytes.Buffer
	taken, err := m.Backup(ctx, &backup)
	require.NoError(t, err)
	near(t, m.wall(), taken)
	require.NoError(t, m.Close())
	m.stepWall(3 * time.Hour)
	m.path = "restored"
	restored, err := Restore(ctx, &backup, m.path, m.given)
	require.NoError(t, err)
	near(t, taken, restored.Forgotten.From)
	near(t, m.wall(), restored.Forgotten.To)
	m.start()
	near(t, taken, m.record("after").CreatedAt)

	m.whileClosed(2*DefaultRetention, 0)
	horizon, err := m.Horizon(ctx)
	require.NoError(t, err)
	near(t, m.wall().Add(-DefaultRetention), horizon.Since)
}

func TestRecordsShowTheTimeAgainOnceTheClockIsCorrected(t *testing.T) {
	for name, wrong := range map[string]time.Duration{"ahead": year, "behind": -year} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.put("before", 0)
			m.whileClosed(0, wrong)
			m.put("during", 0)
			m.whileClosed(time.Minute, -wrong)
			m.put("after", 0)
			near(t, m.wall(), m.record("before").CreatedAt)
			near(t, m.wall(), m.record("after").CreatedAt)
			near(t, m.wall().Add(min(wrong, 0)), m.record("during").CreatedAt) // never in the future
			near(t, m.wall().Add(DefaultRetention), m.record("during").ExpiresAt)
		})
	}
}

func TestCorrectedTimesStayPut(t *testing.T) {
	m := newMachine(t)
	m.stepWall(year)
	m.put("k", 0)
	m.stepWall(-year)
	corrected := m.record("k").CreatedAt
	m.stepWall(8 * time.Hour)
	assert.Equal(t, corrected, m.record("k").CreatedAt)
}

func TestOpeningWithNowFreesNoKey(t *testing.T) {
	for name, corrected := range map[string]time.Duration{"after a step": 0, "after a step and its correction": -year} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.stepWall(year)
			m.put("default", 0)
			m.given.Now = m.wall
			m.whileClosed(0, corrected)
			m.put("custom", 0)
			near(t, m.wall(), m.record("custom").CreatedAt)
			for range 2 {
				m.requireReplay("default")
				m.requireReplay("custom")
				m.given.Now = nil
				m.reopen()
			}
		})
	}
}

func TestDefaultClockNeverStartsBehindTheStore(t *testing.T) {
	ahead := time.Now().Add(year)
	f := newFixture(t, small(Options{FS: vfs.NewMem(), Now: func() time.Time { return ahead }}))
	f.put("expired", time.Minute)
	f.put("kept", time.Hour)
	ahead = ahead.Add(2 * time.Minute)
	f.given.Now = nil
	f.reopen()

	assert.Equal(t, StateFree, f.state("expired"))
	f.requireReplay("kept")
	claim, err := f.Claim(ctx, request("new"))
	require.NoError(t, err)
	near(t, time.Now(), claim.Record.CreatedAt)
}
