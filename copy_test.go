package idemkv

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"os"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
)

// beside returns an empty store on f's clock.
func (f *fixture) beside(opts Options) *fixture {
	opts.Now, opts.FS = f.given.Now, vfs.NewMem()
	return newFixture(f.t, opts)
}

func (f *fixture) copyFrom(src Exporter, opts CopyOptions) CopyReport {
	f.t.Helper()
	report, err := Copy(ctx, f.Engine, src, opts)
	require.NoError(f.t, err)
	return report
}

func (f *fixture) putEach(prefix string, n int) {
	for i := range n {
		f.put(fmt.Sprint(prefix, i), 0)
	}
}

func (f *fixture) requireEach(prefix string, n int) {
	f.t.Helper()
	for i := range n {
		f.requireReplay(fmt.Sprint(prefix, i))
	}
}

// A disturbed source calls a function between the pages of its exports.
type disturbed struct {
	Exporter
	between func()
}

func (d disturbed) Export(ctx context.Context, span idem.Span) iter.Seq2[idem.Page, error] {
	return func(yield func(idem.Page, error) bool) {
		for page, err := range d.Exporter.Export(ctx, span) {
			if d.between(); !yield(page, err) {
				return
			}
		}
	}
}

func TestCopyFindsRecordsThatCompactionMovesMeanwhile(t *testing.T) {
	for name, opts := range map[string]Options{"table": {}, "packs": packEagerly(Options{}), "shards": {Shards: 3}} {
		t.Run(name, func(t *testing.T) {
			opts.FS = vfs.NewMem()
			src := newFixture(t, small(opts))
			for i := range 150 {
				src.put(fmt.Sprint("kept-", i), 0)
				src.put(fmt.Sprint("brief-", i), time.Second)
			}
			src.tick()
			src.time.Advance(time.Second)
			dst, pages := src.beside(Options{}), 0
			var compactErr error
			report := dst.copyFrom(disturbed{src.Engine, func() {
				if pages++; pages == 2 {
					compactErr = src.Compact(ctx)
				}
			}}, CopyOptions{})
			require.NoError(t, compactErr)
			require.EqualValues(t, 150, report.Copied)
			dst.requireEach("kept-", 150)
		})
	}
}

func TestCopyResumesWithoutStartingAgain(t *testing.T) {
	src := newFixture(t, small(Options{FS: vfs.NewMem(), Shards: 2}))
	src.putEach("key-", 300)
	dst := src.beside(Options{})
	interrupted, interrupt := context.WithCancel(ctx)
	defer interrupt()
	_, err := Copy(interrupted, dst.Engine, src.Engine, CopyOptions{Progress: func(p CopyProgress) {
		if p.Done > 200 {
			interrupt()
		}
	}})
	require.ErrorIs(t, err, context.Canceled)
	dst.given.Tool = true
	dst.reopen()

	var read int64
	dst.copyFrom(src.Engine, CopyOptions{Progress: func(p CopyProgress) {
		if !p.Comparing {
			read = max(read, p.Done)
		}
	}})
	require.Less(t, read, int64(100))
	dst.requireEach("key-", 300)
}

func TestCopyStartsAgainWhenTheSourcesFilesWereRolledBack(t *testing.T) {
	for _, later := range []int{3, 40} { // the new log ends before the bookmark, or after it
		src := newFixture(t, Options{})
		src.putEach("first-", 5)
		src.seal() // so that the sample which a pass compares first is intact
		require.NoError(t, src.Close())
		snapshot := t.TempDir()
		require.NoError(t, os.CopyFS(snapshot, os.DirFS(src.path)))
		src.start()
		src.putEach("lost-", 20)
		dst := src.beside(Options{})
		dst.copyFrom(src.Engine, CopyOptions{Live: true})

		require.NoError(t, src.Close())
		src.path = snapshot
		src.time.Advance(time.Second)
		src.start()
		src.putEach("later-", later)
		dst.copyFrom(src.Engine, CopyOptions{})
		dst.requireEach("later-", later)
	}
}

func TestCopyDistrustsTheBookmarkOfARestoredDestination(t *testing.T) {
	src := newFixture(t, Options{FS: vfs.NewMem()})
	src.putEach("key-", 5)
	dst := src.beside(Options{})
	dst.copyFrom(src.Engine, CopyOptions{})
	var backup bytes.Buffer
	_, err := dst.Backup(ctx, &backup)
	require.NoError(t, err)
	require.NoError(t, dst.Close())
	dst.path = "restored"
	_, err = Restore(ctx, &backup, dst.path, dst.given)
	require.NoError(t, err)
	dst.start()
	require.EqualValues(t, 5, dst.copyFrom(src.Engine, CopyOptions{}).Same)
}

func TestCopyIsNotWholeWhileRecordsAreQuarantined(t *testing.T) {
	src := newFixture(t, Options{})
	src.put("sound", 0)
	src.seal()
	src.reopen()
	require.NoError(t, src.Complete(ctx, src.acquire(request("damaged")), Result{Body: incompressible(3 * largeEntry)}))
	src.flushAndFlip(inResult)

	dst := src.beside(Options{})
	_, err := Copy(ctx, dst.Engine, src.Engine, CopyOptions{})
	require.ErrorIs(t, err, ErrQuarantined)
	dst.requireReplay("sound")

	rec, _ := src.Get(ctx, "merchant", "damaged")
	_, err = Resolve(ctx, src, rec, func(context.Context, Record) (Update, error) {
		return Update{Kind: Complete, Result: resultOf("damaged")}, nil
	})
	require.NoError(t, err)
	dst.copyFrom(src.Engine, CopyOptions{})
	dst.requireReplay("damaged")
}

func TestCopyCarriesWallTimesThroughStepsOfBothClocks(t *testing.T) {
	src, dst := newMachine(t), newMachine(t)
	step := func(d time.Duration) {
		src.stepWall(d)
		dst.stepWall(d)
		dst.now() // which notices the step
	}
	src.put("before", 0)
	step(3 * time.Hour)
	src.put("after", 0)
	dst.copyFrom(src.Engine, CopyOptions{Live: true})
	near(t, src.record("before").CreatedAt, dst.record("before").CreatedAt)
	near(t, src.record("after").CreatedAt, dst.record("after").CreatedAt)
	step(-5 * time.Hour)
	src.acquire(request("open"))
	dst.copyFrom(src.Engine, CopyOptions{Full: true})
	for _, key := range []string{"before", "after"} {
		near(t, src.wall().Add(DefaultRetention), dst.record(key).ExpiresAt)
	}
	require.Equal(t, StateInFlight, dst.state("open"))

	dst.stepWall(DefaultRetention)
	_, err := Copy(ctx, dst.Engine, src.Engine, CopyOptions{})
	require.ErrorContains(t, err, "clocks")
}

func TestCopyStopsAtAFullDestination(t *testing.T) {
	src := newFixture(t, Options{FS: vfs.NewMem()})
	src.putEach("key-", 20)
	dst := src.beside(Options{MaxRecords: 10})
	_, err := Copy(ctx, dst.Engine, src.Engine, CopyOptions{})
	require.ErrorIs(t, err, ErrFull)
	require.EqualValues(t, 10, dst.stats().Records)

	dst.given.MaxRecords, dst.given.Tool = 0, true
	dst.reopen()
	dst.copyFrom(src.Engine, CopyOptions{})
	dst.requireEach("key-", 20)
}

func TestAnEncryptedStoreHidesItsBookmarks(t *testing.T) {
	f := newFixture(t, Options{EncryptionKey: testKey(1)})
	require.NoError(t, f.SetBookmark(ctx, "source", "after the-key"))
	f.reopen()
	require.NotContains(t, string(f.desc.Bookmarks["source"]), "the-key")
	text, err := f.Bookmark(ctx, "source")
	require.NoError(t, err)
	require.Equal(t, "after the-key", text)
}
