package idemkv

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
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

func onSmallDisk(t *testing.T, opts Options) (f *fixture, mount string) {
	mount = t.TempDir()
	if err := syscall.Mount("tmpfs", mount, "tmpfs", 0, "size=96m"); err != nil {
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

func TestReallyFullDisk(t *testing.T) {
	f, mount := onSmallDisk(t, Options{MinFreeBytes: 1}) // as when the disk fills between two looks at it
	f.put("early", 0)
	hog := filepath.Join(mount, "hog")
	require.NoError(t, os.WriteFile(hog, make([]byte, 80<<20), 0o600))

	acknowledged, err := f.fill()
	require.ErrorIs(t, err, ErrUnavailable)
	require.ErrorIs(t, err, syscall.ENOSPC)
	assert.ErrorIs(t, f.Health(), syscall.ENOSPC)
	assert.ErrorIs(t, f.Close(), syscall.ENOSPC)

	_ = os.WriteFile(hog+"2", make([]byte, 32<<20), 0o600) // takes whatever is left
	_, err = Open(f.path, f.given)
	require.ErrorIs(t, err, ErrUnavailable)
	require.ErrorIs(t, err, syscall.ENOSPC)

	require.NoError(t, os.Remove(hog))
	f.start()
	f.requireReplay("early")
	require.Positive(t, acknowledged)
	for n := range acknowledged {
		require.Equal(t, StateCompleted, f.state(fmt.Sprint(n)))
	}
}

func TestDefaultFloorKeepsADiskFromFilling(t *testing.T) {
	f, _ := onSmallDisk(t, Options{Retention: time.Second})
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
