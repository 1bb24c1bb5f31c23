//go:build !race

// The race detector allocates each grown slice twice.

package idemhttp

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMemoryIsASmallMultipleOfTheBody(t *testing.T) {
	const size = maxPooledBytes + 1<<20
	repeat := func(open, item, last string) string { return open + strings.Repeat(item, size/len(item)) + last }
	deep := strings.Repeat(`{"z":0,"a":`, maxJSONDepth-1) + "0" + strings.Repeat("}", maxJSONDepth-1) + ","
	for name, body := range map[string]string{
		"nested arrays":  repeat("", "[", ""),
		"nested objects": repeat("", `{"":`, ""),
		"many deep":      repeat("[", deep, "0]"),
		"many members":   repeat("{", `"":0,`, `"":0}`),
		"case twins":     repeat("{", `"":0,`, `"é":0}`),
		"many objects":   repeat("[", "{},", "{}]"),
		"escapes":        repeat(`"`, `\n`, `"`),
	} {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body))
		r.Header.Set("Content-Type", "application/json")
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		held, p := readBody(nil, r, DefaultMaxBodyBytes, new(bytes.Buffer))
		require.Nil(t, p)
		fingerprint(r, held, nil)
		runtime.ReadMemStats(&after)
		multiple := float64(after.TotalAlloc-before.TotalAlloc) / size
		assert.Less(t, multiple, 5.0, name)
		t.Logf("%s: %.1f times the body", name, multiple)
	}
}

func TestABodyGivesNoAccessToItsBuffer(t *testing.T) {
	body, p := readBody(nil, httptest.NewRequest(http.MethodPost, "/", strings.NewReader("x")), 100, new(bytes.Buffer))
	require.Nil(t, p)
	assert.Equal(t, 1, cap(body))
}
