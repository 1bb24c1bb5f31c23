package main

import (
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

func TestResolveAStep(t *testing.T) {
	everywhere(t, nil, func(t *testing.T, d deployment) {
		runs := 0
		attempt := func() (last string, err error) {
			req := request("k")
			req.Resume = true
			d.service(func(store idemkv.Store) {
				last, _, err = idemkv.DoValue(t.Context(), store, req, func(ctx context.Context, a *idemkv.Attempt) (string, error) {
					_, _ = idemkv.Step(ctx, a, "reserve", func(context.Context) (string, error) { runs++; return payload, nil })
					return idemkv.Step(ctx, a, "charge\x1b", func(context.Context) (string, error) { runs++; return "", io.EOF })
				})
			})
			return last, err
		}
		_, err := attempt()
		require.ErrorIs(t, err, idemkv.ErrIndeterminate)
		shown := d.ok("get", scope, "k")
		require.Contains(t, shown, "reserve: completed")
		require.Contains(t, shown, `"charge\x1b": indeterminate`)
		require.NotContains(t, shown+d.ok("get", scope, "k", "--json"), payload)

		found := d.file("charge.json", `"ch_1"`)
		require.Contains(t, d.exits(exitUsage, d.resolving("k", "complete", "--result-file", found)...).stderr, "--step")
		d.exits(exitUsage, d.resolving("k", "complete", "--result-file", found, "--step", "charge")...)
		d.exits(exitUsage, d.resolving("k", "complete", "--result-file", found, "--step", "charge\x1b", "--http-status", "201")...)
		require.Contains(t, d.exits(exitUsage, d.resolving("k", "complete", "--result-file", found, "--step", "reserve")...).stderr, "would replace its value")
		require.Contains(t, d.ok(d.resolving("k", "complete", "--result-file", found, "--step", "charge\x1b")...), "until a retry resumes it")
		require.Contains(t, d.ok("get", scope, "k"), "none is unknown")

		last, err := attempt()
		require.NoError(t, err)
		require.Equal(t, "ch_1", last)
		require.Equal(t, 2, runs)
	})
}
