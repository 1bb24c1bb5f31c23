package idemkv

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var noise = func() []byte {
	b := make([]byte, 512<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func onSmallDisk(t *testing.T, mebibytes int, opts Options) (f *fixture, mount string) {
	mount = t.TempDir()
	if err := syscall.Mount("tmpfs", mount, "tmpfs", 0, fmt.Sprintf("size=%dm", mebibytes)); err != nil {
		if os.Getenv("IDEMKV_REQUIRE_SERVERS") == "" {
			t.Skipf("mounting a tmpfs needs root: %v", err)
		}
		require.NoError(t, err)
	}
	t.Cleanup(func() { assert.NoError(t, syscall.Unmount(mount, 0)) })
	f = &fixture{t: t, path: filepath.Join(mount, "store"), given: opts, time: new(fakeClock)}
	f.given.Now = f.time.Now
	f.start()
	t.Cleanup(func() { _ = f.Close() })
	return f, mount
}

// fill completes keys until the store refuses, and returns how many it took.
func (f *fixture) fill() (n int, err error) {
	for ; ; n++ {
		claim, err := f.Claim(ctx, request(fmt.Sprint(n)))
		if err == nil {
			err = f.Complete(ctx, claim.Token, Result{Body: noise[:20<<10]})
		}
		if err != nil {
			return n, err
		}
	}
}

// hog has another program take all the free space of a volume, until free is called.
func hog(t *testing.T, mount string) (free func()) {
	file, err := os.CreateTemp(mount, "hog")
	require.NoError(t, err)
	for err == nil {
		_, err = file.Write(noise)
	}
	require.ErrorIs(t, err, syscall.ENOSPC)
	require.NoError(t, file.Close())
	return func() { require.NoError(t, os.Remove(file.Name())) }
}

func TestVolumeThatAnotherProgramFills(t *testing.T) {
	f, mount := onSmallDisk(t, 256, Options{Retention: time.Minute})
	f.put("early", time.Hour)
	f.putMany("brief", 200, 10<<10)
	var tokens []Token
	for k := range 8 {
		tokens = append(tokens, f.acquire(request(fmt.Sprint("open", k))))
	}

	free := hog(t, mount)
	for _, tok := range tokens[:4] { // small writes find the disk full, and the store heals on its reserve
		require.NoError(t, f.Complete(ctx, tok, Result{Body: noise[:1<<10]}))
	}
	for _, tok := range tokens[4:] {
		require.NoError(t, f.Complete(ctx, tok, Result{Body: noise}))
	}
	eventually(t, func() bool { return errors.Is(f.Ready(), ErrFull) })
	_, err := f.Claim(ctx, request("new"))
	require.ErrorIs(t, err, ErrFull)
	f.requireReplay("early")
	f.time.Advance(time.Minute)
	require.NoError(t, f.Compact(ctx))

	free()
	eventually(t, func() bool { return f.Health() == nil })
	f.put("new", 0)
}

func TestStoreOpensOnAFullVolume(t *testing.T) {
	f, mount := onSmallDisk(t, 256, Options{Retention: time.Minute})
	f.putMany("brief", 300, 10<<10) // these are in the WAL, which Open writes to a table
	tok := f.acquire(request("open"))
	require.NoError(t, f.Close())

	hog(t, mount)
	f.start()
	require.NoError(t, f.Complete(ctx, tok, resultOf("open")))
	f.time.Advance(time.Minute - 1)
	for range 3 { // the other program goes on, and takes what each Close leaves
		require.NoError(t, f.Close())
		hog(t, mount)
		f.start()
	}
	f.requireReplay("open")
	f.time.Advance(1)
	require.NoError(t, f.Compact(ctx))
	assert.Zero(t, f.stats().Records)
}

func TestStoreDoesNotFillItsOwnVolume(t *testing.T) {
	for callers, size := range map[int]int{256: 1 << 20, 32: 4 << 20} {
		f, _ := onSmallDisk(t, 512, Options{Retention: time.Minute})
		result := Result{Body: make([]byte, size)}
		_, _ = rand.NewChaCha8([32]byte{}).Read(result.Body)
		var stored atomic.Int64
		var group sync.WaitGroup
		for c := range callers {
			group.Go(func() {
				for n := 0; ; n++ {
					claim, err := f.Claim(ctx, request(fmt.Sprint(c, "-", n)))
					if err != nil {
						assert.ErrorIs(t, err, ErrFull)
						return
					}
					assert.NoError(t, f.Complete(ctx, claim.Token, result), "an admitted claim has room for its result")
					stored.Add(int64(size))
				}
			})
		}
		group.Wait()
		assert.Greater(t, stored.Load(), int64(128<<20))
		assert.Zero(t, f.stats().Recoveries, "no write has failed")

		f.reopen()
		f.time.Advance(time.Minute)
		eventually(t, func() bool { return f.stats().DiskBytes < 64<<20 && f.Health() == nil })
		require.NoError(t, f.Close())
	}
}

func TestDefaultFloorKeepsADiskFromFilling(t *testing.T) {
	f, _ := onSmallDisk(t, 128, Options{Retention: time.Second})
	f.put("long-lived", time.Hour)
	for k := range 40 { // the oldest segments must be copied while the disk is at its floor
		req := request(fmt.Sprint("ballast", k))
		req.Retention = time.Hour
		require.NoError(t, f.Complete(ctx, f.acquire(req), Result{Body: noise[:512<<10]}))
	}
	tok := f.acquire(request("open"))
	_, err := f.fill()
	require.ErrorIs(t, err, ErrUnavailable)
	require.ErrorIs(t, err, ErrFull)
	assert.ErrorIs(t, f.Health(), ErrFull)
	f.requireReplay("long-lived")
	assert.NoError(t, f.Complete(ctx, tok, Result{}))

	f.time.Advance(time.Second)
	eventually(t, func() bool { return f.Health() == nil })
	f.put("new", 0)
	f.requireReplay("long-lived")
}
