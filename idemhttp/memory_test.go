//go:build !race

// The race detector allocates each grown slice twice.

package idemhttp

import (
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// read returns an exchange that has read r's body, under a budget of its own.
func read(t *testing.T, r *http.Request, buffer *bodyBuffer) *exchange {
	x := &exchange{guard: &guard{MaxBodyBytes: DefaultMaxBodyBytes}, r: r, memory: share{budget: NewBudget(1)}}
	require.Nil(t, x.readBody(buffer))
	return x
}

// allocatedBy returns the bytes that f allocates.
func allocatedBy(f func()) int64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int64(after.TotalAlloc - before.TotalAlloc)
}

func TestBudgetCoversAFingerprint(t *testing.T) {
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
		held := read(t, r, new(bodyBuffer)).body
		allocated := allocatedBy(func() { fingerprint(r, held, nil) })
		assert.Less(t, allocated, fingerprintCost(r, held), name)
		narrowing := Options{IgnoreFields: []string{"sent_at", ".sent_at"}}
		withField := []byte(`[{"sent_at":1},` + body + "]")
		assert.Less(t, allocatedBy(func() { narrowing.fingerprint(r, withField) }), narrowing.fingerprintCost(r, withField), name)
		t.Logf("%s: %.1f times the body", name, float64(allocated)/size)
	}
}

func TestIdleBuffersDoNotSurviveACollection(t *testing.T) {
	live := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	body := `"` + strings.Repeat("x", maxPooledBytes-2) + `"`
	live() // a sync.Pool takes two collections to let go of what earlier tests left
	before, buffer := live(), new(bodyBuffer)
	digestJSON(read(t, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)), buffer).body)
	buffer.reset()
	assert.Less(t, live()-before, int64(maxPooledBytes/4))
	runtime.KeepAlive(body)
}

func TestABodyGivesNoAccessToItsBuffer(t *testing.T) {
	x := read(t, httptest.NewRequest(http.MethodPost, "/", strings.NewReader("x")), new(bodyBuffer))
	assert.Equal(t, 1, cap(x.body))
}
