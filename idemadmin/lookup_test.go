package idemadmin_test

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestNoAnswerShowsAPayloadAndNoLogAKey(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	f.put("key-done", idemkv.Complete)
	f.put("key-open", idemkv.Abandon)

	for _, call := range [][2]string{
		{"get", `{"scope":"merchant-42","key":"key-done"}`}, {"get", `{"scope":"merchant-42","key":"key-open"}`},
		{"find", `{}`}, {"unresolved", ``}, {"erase", `{"scope":"merchant-42","key":"key-done","reason":"r"}`},
	} {
		got := s.post(call[0], call[1])
		require.Equal(t, http.StatusOK, got.status)
		require.Contains(t, got.body, `"reference":"order-key-`)
		for _, hidden := range []string{payload, base64.RawStdEncoding.EncodeToString([]byte(payload[:12])), "ingerprint", "heckpoint"} {
			require.NotContains(t, got.body, hidden, call[0])
		}
	}
	s.post("key-in-path", "")
	s.post("get?key=key-in-query", "")
	s.post("find", `{"since":"key-misplaced"}`)
	_, log := f.seen()
	require.Contains(t, log, "verb=erase actor=support")
	require.NotContains(t, log, "key-")
}

func TestAnyBytesSurviveTheTrip(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	keys := []string{"\xff", "\xfe", "\ufffd", "a\x00b", " a ", `"a"`, `a\`, "a/../b?c#d", "é", "e\u0301", "\u009b31m\u202e\x7f", "😀\U000e0001", `{"base64":"/w=="}`}
	random := rand.NewChaCha8([32]byte{1})
	for i := range 50 {
		key := make([]byte, 3+i*4)
		_, _ = random.Read(key)
		keys = append(keys, string(key))
	}
	for _, key := range keys {
		f.put(key, idemkv.Complete)
	}
	for _, key := range keys {
		rec, err := s.Get(t.Context(), identity(key))
		require.NoError(t, err)
		require.Equal(t, identity(key), rec.Identity)
		for _, q := range []admin.Query{{Key: admin.Name(key)}, {Reference: admin.Name("order-" + key)}, {RequestID: admin.Name("req-" + key)}} {
			found, _ := s.find(q)
			require.Equal(t, []admin.Record{rec}, found)
		}
	}
	require.False(t, strings.ContainsFunc(s.post("find", "{}").body, func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }))
}

func TestNotFoundSaysHowFarBackTheStoreSees(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	want, err := f.engine.Horizon(t.Context())
	require.NoError(t, err)

	_, err = s.Get(t.Context(), identity("missing"))
	require.ErrorIs(t, err, idemkv.ErrNotFound)
	require.True(t, want.Since.Equal(admin.ProblemOf(err).Horizon.Since))
	_, summary := s.find(admin.Query{Reference: "missing"})
	require.True(t, want.Since.Equal(summary.Horizon.Since))

	require.NoError(t, f.engine.Close())
	_, err = s.Get(t.Context(), identity("missing"))
	require.ErrorIs(t, err, idemkv.ErrClosed)
}

func TestAnotherServerDoesNotSpeakForTheStore(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusFound, http.StatusNotFound} {
		calls := make(chan struct{}, 16)
		s := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			calls <- struct{}{}
			w.Header().Set("Location", "/login")
			w.Header().Set("Content-Type", map[bool]string{true: admin.JSONType, false: admin.ProblemType}[status == http.StatusOK])
			w.WriteHeader(status)
			fmt.Fprint(w, `{"code":"not-found"}`)
		}))
		_, err := s.Get(t.Context(), identity("k"))
		require.ErrorIs(t, err, idemkv.ErrUnavailable)
		require.NotErrorIs(t, err, idemkv.ErrNotFound)
		require.Len(t, calls, 1)
	}
}

func TestLimitSaysWhetherThereIsMore(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	for i := range 5 {
		f.put(strconv.Itoa(i), idemkv.Abandon)
	}
	for limit, want := range map[int]admin.Summary{0: {Count: 5}, 4: {Count: 4, More: true}, 5: {Count: 5}, 6: {Count: 5}} {
		found, summary := s.find(admin.Query{Backlog: admin.Backlog{Limit: limit}})
		require.Len(t, found, want.Count)
		require.Equal(t, want.More, summary.More)
	}
	require.Contains(t, s.post("unresolved", `{"scope":"merchant-42","limit":2}`).body, `"count":2,"more":true`)
	require.Contains(t, s.post("unresolved", `{"scope":"other"}`).body, `"count":0,"more":false`)
}

func TestBadRequestsNameTheCause(t *testing.T) {
	s := newFixture(t).serve()
	for body, want := range map[string]string{
		`{"ref":"a"}`:                       `/ref\"`,
		`{"withResults":true}`:              `/withResults`,
		`{"reference":""}`:                  `is empty`,
		`{"reference":null}`:                `must be a string`,
		`{"reference":981}`:                 `must be a string`,
		`{"reference":{"base64":"?"}}`:      `base64`,
		`{"reference":{"hex":"ff"}}`:        `/reference/hex`,
		`{"reference":"a","reference":"b"}`: `twice`,
		"{\"reference\":\"\xff\"}":          `UTF-8`,
		`{"reference":"\ud800"}`:            `UTF-8`,
		`{"since":"01/02/2026"}`:            `RFC 3339`,
		`{"state":"done"}`:                  `in-flight, completed`,
		`{"state":"free"}`:                  `in-flight, completed`,
		`{"limit":"5"}`:                     `whole number`,
		`{"limit":-1}`:                      `negative`,
		`{} {}`:                             `one JSON object`,
		``:                                  `body is empty`,
		`{"since":"2026-03-01 12:00"}`:      `its zone`,
		`{"since":"2026-03-01Z","until":"2026-03-01Z"}`: `the next day`,
		`[]`:   `JSON object`,
		`null`: `JSON object`,
	} {
		got := s.post("find", body)
		require.Equal(t, http.StatusBadRequest, got.status, body)
		require.Contains(t, got.body, want, body)
	}
	require.Contains(t, s.post("find?reference=a", "").body, "JSON body")
	require.Contains(t, s.post("", "").body, "backup, compact, erase")
	require.Equal(t, http.StatusRequestEntityTooLarge, s.post("find", strings.Repeat(" ", 65<<10)).status)
	require.Equal(t, http.StatusOK, s.post("find", "\ufeff{\r\n\"state\": \"In Flight\", \"since\": \"2026-03-01 12:00:00+0100\"\r\n}\r\n").status)
}
