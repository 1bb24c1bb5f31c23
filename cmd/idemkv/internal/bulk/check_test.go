package bulk

import (
	"encoding/csv"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/admin"
)

func TestAnAlteredKeyThatCouldMeanAnotherRecordIsRefused(t *testing.T) {
	for _, c := range []struct {
		exported, shown string
		malformed       bool
	}{
		{"007", "7", true},
		{"008", "8", false},
		{"東京-1", "大阪-1", true},
		{"東京-1", "??-1", false},
		{"café", "cafÃ©", false},
	} {
		var exported strings.Builder
		require.NoError(t, Export(&exported, CSV, []admin.Record{
			{Scope: "merchant", Key: admin.Name(c.exported), Attempt: "1-hq1abc"},
			{Scope: "merchant", Key: "7", Attempt: "1-hq1abd"},
		}, time.Now()))
		rows, err := csv.NewReader(strings.NewReader(strings.TrimPrefix(exported.String(), "\uFEFF"))).ReadAll()
		require.NoError(t, err)
		set := func(row int, column, text string) { rows[row][slices.Index(rows[0], column)] = text }
		set(1, colKey, c.shown)
		set(1, colOutcome, "void")
		set(2, colOutcome, "complete")
		set(2, colNoResult, "yes")
		var saved strings.Builder
		require.NoError(t, csv.NewWriter(&saved).WriteAll(rows))

		file, err := Read([]byte(saved.String()), ReadOptions{Reason: "asked the bank"})
		require.NoError(t, err)
		require.Equal(t, c.malformed, file.Rows[0].Result.Status == StatusMalformed, "%s as %s", c.exported, c.shown)
	}
}
