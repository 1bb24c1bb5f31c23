package pgstore_test

import (
	"context"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/pgstore"
)

func TestTheManualsStatementEndsResumingAfterARestore(t *testing.T) {
	manual, err := os.ReadFile("../docs/deployment.md")
	require.NoError(t, err)
	statement := regexp.MustCompile(`(?s)UPDATE idemkv_records.*?;`).Find(manual)

	s, req, charges := newService(t, pgstore.Options{}), request("k"), 0
	records := s.schema + ".idemkv_records"
	req.Resume = true
	fulfil := func(stop error) error {
		_, _, err := idemkv.DoValue(t.Context(), s, req, func(ctx context.Context, a *idemkv.Attempt) (int, error) {
			_, err := idemkv.Step(ctx, a, "reserve", func(context.Context) (int, error) { return 0, a.Checkpoint(ctx, []byte("\xff")) })
			require.NoError(t, err)
			if stop != nil {
				return 0, stop
			}
			return idemkv.Step(ctx, a, "charge", func(context.Context) (int, error) { charges++; return 0, nil })
		})
		return err
	}
	require.ErrorIs(t, fulfil(errDeclined), errDeclined)
	s.exec("CREATE TABLE " + records + "_backup AS TABLE " + records)
	require.NoError(t, fulfil(nil))

	s.exec("TRUNCATE " + records + "; INSERT INTO " + records + " TABLE " + records + "_backup")
	s.exec(strings.Replace(string(statement), "idemkv_records", records, 1))
	require.ErrorIs(t, fulfil(nil), idemkv.ErrIndeterminate)
	require.Equal(t, 1, charges)
	rec, err := s.Get(t.Context(), scope, "k")
	require.NoError(t, err)
	steps, err := rec.Steps.All()
	require.NoError(t, err)
	require.Len(t, steps, 1)
	require.True(t, rec.Restored)
	require.Equal(t, "\xff", string(rec.Checkpoint))
}
