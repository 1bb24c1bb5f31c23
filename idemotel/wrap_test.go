package idemotel_test

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemotel"
	"github.com/idemkv/idemkv/memstore"
	"github.com/idemkv/idemkv/storetest"
)

func TestConformanceOfTheEngine(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) storetest.Opener {
		dir := t.TempDir()
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := idemkv.Open(dir, idemkv.Options{
				Retention: c.Retention, Lease: c.Lease, IndeterminateRetention: c.IndeterminateRetention,
				MaxResultBytes: c.MaxResultBytes, MaxWaiters: c.MaxWaiters, Tool: c.Tool, Observer: c.Observer, Now: c.Now,
			})
			if err != nil {
				return nil, err
			}
			return idemotel.Wrap(store, newRecorder(t).options)
		}
	})
}

func TestConformanceOfMemstore(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) storetest.Opener {
		open := memstore.New
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := open(c)
			if err != nil {
				return nil, err
			}
			open = store.Reopen
			return idemotel.Wrap(store, newRecorder(t).options)
		}
	})
}

type (
	backuper interface {
		Backup(context.Context, io.Writer) (time.Time, error)
	}
	readier interface{ Ready() error }
)

func is[T any](store idem.Store) bool {
	_, ok := store.(T)
	return ok
}

func interfacesOf(s idem.Store) map[string]bool {
	return map[string]bool{
		"Batcher": is[idem.Batcher](s), "Finder": is[idem.Finder](s), "Operable": is[idem.Operable](s), "Closer": is[io.Closer](s),
		"Compacter": is[storetest.Compacter](s), "Drainer": is[storetest.Drainer](s), "Backup": is[backuper](s), "Ready": is[readier](s),
	}
}

func TestTheWrapperHasExactlyTheStoresInterfaces(t *testing.T) {
	e := openEngine(t)
	for _, store := range []idem.Store{
		e, openMemstore(t), struct{ idem.Store }{e}, struct{ idem.Batcher }{e}, struct{ idem.Finder }{e},
		struct{ idem.Operable }{e}, struct{ storetest.Store }{e}, struct{ idemotel.Store }{e},
		struct {
			idem.Store
			readier
			backuper
		}{e, e, e},
		struct {
			idem.Finder
			storetest.Drainer
			storetest.Compacter
		}{e, e, e},
	} {
		wrapped, err := idemotel.WrapAs(store, idemotel.Options{})
		require.NoError(t, err)
		require.Equal(t, interfacesOf(store), interfacesOf(wrapped), "%T", store)
	}
}

func TestWrapAsRefusesWhatItCannotReturn(t *testing.T) {
	_, err := idemotel.WrapAs(openMemstore(t), idemotel.Options{})
	require.ErrorIs(t, err, idem.ErrInvalid)
	_, err = idemotel.Wrap(nil, idemotel.Options{})
	require.ErrorIs(t, err, idem.ErrInvalid)
}

func TestItCompilesNoStoreAndNoSDK(t *testing.T) {
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	for _, unwanted := range []string{"cockroachdb", "jackc", "otel/sdk"} {
		require.NotContains(t, string(deps), unwanted)
	}
}

func TestTheGeneratedFileIsCurrent(t *testing.T) {
	fresh := filepath.Join(t.TempDir(), "combine.go")
	require.NoError(t, exec.CommandContext(t.Context(), "go", "run", "./internal/gen", fresh).Run())
	want, err := os.ReadFile(fresh)
	require.NoError(t, err)
	got, err := os.ReadFile("combine.go")
	require.NoError(t, err)
	require.Equal(t, string(want), string(got), "run go generate")
}
