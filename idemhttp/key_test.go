package idemhttp

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/frontend"
)

var keySpellings = map[string]string{
	`8e03978e-40d5-43e8-bc93-6894a57f9324`: "8e03978e-40d5-43e8-bc93-6894a57f9324",
	`"abc"`:                                "abc",
	" abc\t":                               "abc",
	`ABC`:                                  "ABC",
	`007`:                                  "007",
	`order 1;line=2`:                       "order 1;line=2",
	`YWJj+/==`:                             "YWJj+/==",
	`"a,b"`:                                "a,b",
	`"a\"b\\"`:                             `a"b\`,
	`"abc";v=1`:                            "abc",
	`"` + strings.Repeat(`\\`, 255) + `"`:  strings.Repeat(`\`, 255),
}

func TestKeySpellings(t *testing.T) {
	for line, want := range keySpellings {
		key, err := frontend.ParseKey([]string{line, line})
		assert.NoError(t, err, line)
		assert.Equal(t, want, key)
	}
}

func FuzzParseKey(f *testing.F) {
	for line := range keySpellings {
		f.Add(line)
	}
	f.Add(`"a";b=@1;c=%"%c3%a9";d=:YQ==:;e=1.5`)
	f.Fuzz(func(t *testing.T, line string) {
		key, err := frontend.ParseKey([]string{line})
		if err != nil {
			return
		}
		require.True(t, len(key) >= 1 && len(key) <= MaxKeyLength)
		if bare := strings.Trim(line, " \t"); bare[0] != '"' {
			require.Equal(t, bare, key)
		}
		quoted, err := httpsfv.Marshal(httpsfv.NewItem(key))
		require.NoError(t, err)
		again, err := frontend.ParseKey([]string{quoted, line})
		require.NoError(t, err)
		require.Equal(t, key, again)
	})
}

func TestRetryAfter(t *testing.T) {
	now := time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)
	date := func(d time.Duration) string { return now.Add(d).Format(http.TimeFormat) }
	for value, want := range map[string]time.Duration{
		"": 0, "soon": 0, "-1": 0, "NaN": 0, "3": 3 * time.Second, "0.5": time.Second / 2,
		"99999999999999999999": (1<<31 - 1) * time.Second, date(time.Minute): time.Minute, date(-time.Minute): 0,
	} {
		assert.Equal(t, want, retryAfter(&http.Response{Header: http.Header{"Retry-After": {value}}}, now), value)
	}
	skewed := http.Header{"Retry-After": {date(time.Hour + time.Second)}, "Date": {date(time.Hour)}}
	assert.Equal(t, time.Second, retryAfter(&http.Response{Header: skewed}, now))
}
