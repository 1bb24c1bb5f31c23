package idemadmin_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// A failing store's streams break after some bytes or records.
type failing struct {
	*idemkv.Engine
	after int
}

func (f failing) Backup(_ context.Context, w io.Writer) (time.Time, error) {
	if f.after > 0 {
		_, _ = w.Write(make([]byte, f.after))
	}
	return time.Time{}, idemkv.ErrDamaged
}

func (f failing) Find(context.Context, idemkv.Query) iter.Seq2[idemkv.Record, error] {
	return func(yield func(idemkv.Record, error) bool) {
		for range f.after {
			if !yield(idemkv.Record{Scope: scope, Key: "k"}, nil) {
				return
			}
		}
		yield(idemkv.Record{}, idemkv.ErrDamaged)
	}
}

func swallowingPanics(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() { _ = recover() }()
		h.ServeHTTP(w, r)
	})
}

func TestStreamThatFailsIsNeverTakenForWhole(t *testing.T) {
	f := newFixture(t)
	ignore := func(admin.Record) error { return nil }

	early := serve(t, f.handler(failing{f.engine, 0}, allowAll))
	require.ErrorIs(t, early.Backup(t.Context(), io.Discard), idemkv.ErrDamaged)
	_, err := early.Find(t.Context(), admin.Query{}, ignore)
	require.ErrorIs(t, err, idemkv.ErrDamaged)

	late := f.handler(failing{f.engine, 10_000}, allowAll)
	for _, verb := range []string{"backup", "find"} {
		require.ErrorIs(t, serve(t, late).post(verb, "{}").err, io.ErrUnexpectedEOF, "even a plain client notices")
	}
	for _, h := range []http.Handler{late, swallowingPanics(late)} {
		s := serve(t, h)
		require.ErrorIs(t, s.Backup(t.Context(), io.Discard), idemkv.ErrUnavailable)
		_, err = s.Find(t.Context(), admin.Query{}, ignore)
		require.ErrorIs(t, err, idemkv.ErrUnavailable)
	}
	_, log := f.seen()
	require.Contains(t, log, idemkv.ErrDamaged.Error())
}

const writeTimeout = 200 * time.Millisecond

type slow struct{ *idemkv.Engine }

func (s slow) Backup(ctx context.Context, w io.Writer) (time.Time, error) {
	time.Sleep(2 * writeTimeout)
	return s.Engine.Backup(ctx, w)
}

func TestBackupOutlastsTheServersWriteTimeout(t *testing.T) {
	f := newFixture(t)
	f.put("k", idemkv.Complete)
	s := serve(t, f.handler(slow{f.engine}, allowAll), func(s *http.Server) { s.WriteTimeout = writeTimeout })
	var backup bytes.Buffer
	require.NoError(t, s.Backup(t.Context(), &backup))
	restored, err := idemkv.Restore(t.Context(), &backup, t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	require.EqualValues(t, 1, restored.Records)
}

func TestStoreWithoutBackupOrCompactionSaysSo(t *testing.T) {
	f := newFixture(t)
	s := serve(t, f.handler(struct{ idemkv.Operable }{f.engine}, allowAll))
	require.ErrorIs(t, s.Backup(t.Context(), io.Discard), errors.ErrUnsupported)
	require.ErrorIs(t, s.Compact(t.Context()), errors.ErrUnsupported)
}
