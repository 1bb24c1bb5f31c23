package main

import (
	"context"
	"encoding/csv"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/cmd/idemkv/internal/bulk"
	"github.com/idemkv/idemkv/internal/admin"
)

// A sheet is an exported file, as a spreadsheet holds it. Its first row has the headings.
type sheet [][]string

func (sh shell) sheet(flags ...string) sheet {
	text := sh.ok(append([]string{"unresolved", "--format", "csv"}, flags...)...)
	rows, err := csv.NewReader(strings.NewReader(strings.TrimPrefix(text, "\ufeff"))).ReadAll()
	require.NoError(sh, err)
	return rows
}

func (s sheet) column(name string) int { return slices.Index(s[0], name) }

// row finds a record's row by its key as it was exported.
func (s sheet) row(key string) []string {
	return s[slices.IndexFunc(s, func(row []string) bool { return row[s.column("key")] == key })]
}

// with returns a copy in which one row has other cells, given as column and value.
func (s sheet) with(key string, cells ...string) sheet {
	s = slices.Clone(s)
	for i := range s {
		s[i] = slices.Clone(s[i])
	}
	row := s.row(key)
	for pair := range slices.Chunk(cells, 2) {
		row[s.column(pair[0])] = pair[1]
	}
	return s
}

func (s sheet) without(columns ...string) (rest sheet) {
	for _, row := range s {
		var kept []string
		for i, cell := range row {
			if !slices.Contains(columns, s[0][i]) {
				kept = append(kept, cell)
			}
		}
		rest = append(rest, kept)
	}
	return rest
}

func (s sheet) saved(separator rune) string {
	var text strings.Builder
	w := csv.NewWriter(&text)
	w.Comma = separator
	_ = w.WriteAll(s)
	return text.String()
}

// apply resolves a file, and returns the status of each row by its key.
func (sh shell) apply(code int, content string, flags ...string) map[string]string {
	sh.Helper()
	out := sh.exits(code, append([]string{"resolve", "--file", sh.file("filled", content), "--reason", "ticket 9", "--json"}, flags...)...)
	statuses := make(map[string]string)
	for line := range strings.Lines(out.stdout) {
		var report bulk.Report
		require.NoError(sh, json.Unmarshal([]byte(line), &report))
		statuses[string(report.Key)] = strings.TrimSpace(string(report.Status + " " + report.Code))
	}
	return statuses
}

func abandoned(keys ...string) map[string]idemkv.UpdateKind {
	records := make(map[string]idemkv.UpdateKind)
	for _, key := range keys {
		records[key] = idemkv.Abandon
	}
	return records
}

// frozen returns a service whose records were all abandoned in the same microsecond, so that they have the same attempt.
func frozen(t *testing.T, keys ...string) (shell, *idemkv.Engine) {
	at := time.Now().Add(-time.Hour)
	engine := openEngine(t, t.TempDir(), idemkv.Options{Now: func() time.Time { return at }})
	for _, key := range keys {
		require.NoError(t, put(t.Context(), engine, key, idemkv.Abandon))
	}
	return serve(t, adminHandler(t, engine)), engine
}

func TestResolveAFile(t *testing.T) {
	everywhere(t, abandoned("http-paid", "declined", "lost", "blank", "http-unfit", "other-way", "gone", "retried"), func(t *testing.T, d deployment) {
		d.putAt(0, abandoned("fresh"))
		file := d.sheet().
			with("http-paid", "outcome", "complete", "http_status", "201", "result", `{"id":"ch_1"}`, "reason", "the bank shows it").
			with("declined", "outcome", "fail", "failure_reason", "no funds").
			with("lost", "outcome", "void").
			with("fresh", "outcome", "void").
			with("http-unfit", "outcome", "complete", "result", "{}").
			with("other-way", "outcome", "void").
			with("gone", "outcome", "complete", "no_result", "yes").
			with("retried", "outcome", "void").saved(',')
		d.ok(d.resolving("other-way", "complete", "--no-result")...)
		d.ok(d.resolving("gone", "void")...)
		d.service(func(store idemkv.Store) {
			req := request("retried")
			req.TakeOver = true
			claim, err := store.Claim(t.Context(), req)
			require.NoError(t, err)
			_, err = store.Update(t.Context(), claim.Token, idemkv.Update{Kind: idemkv.Abandon})
			require.NoError(t, err)
		})
		want := func(done string) map[string]string {
			return map[string]string{
				"http-paid": done, "declined": done, "lost": done, "blank": "blank", "fresh": "refused too-soon", "http-unfit": "refused invalid",
				"other-way": "refused contradicted", "gone": "refused contradicted", "retried": "refused stale",
			}
		}
		before := decode[listing](d.shell, "find").Records
		require.Equal(t, want("would resolve"), d.apply(exitRefused, file, "--dry-run"))
		require.ElementsMatch(t, before, decode[listing](d.shell, "find").Records)
		require.Equal(t, want("resolved"), d.apply(exitRefused, file))

		require.Regexp(t, `201 Created(?s:.*)resolved by +\S.*\nreason +the bank shows it\n`, d.ok("get", scope, "http-paid"))
		require.EqualValues(t, "ticket 9", decode[admin.Record](d.shell, "get", scope, "declined").Resolution.Reason)
		result, err := d.retry("declined")
		require.ErrorIs(t, err, idemkv.ErrFailed)
		require.JSONEq(t, `{"reason":"no funds","value":null}`, string(result.Body))
		require.Equal(t, want("already so"), d.apply(exitRefused, file))

		// A retry of the voided key is not voided by the old row.
		d.putAt(0, abandoned("lost"))
		require.Equal(t, want("already so"), d.apply(exitRefused, file))
		_, err = d.retry("lost")
		require.ErrorIs(t, err, idemkv.ErrIndeterminate)
	})
}

func TestResolveStepsFromAFile(t *testing.T) {
	everywhere(t, nil, func(t *testing.T, d deployment) {
		serviceShift.Store(int64(-time.Minute))
		d.service(func(store idemkv.Store) {
			for _, key := range []string{"paid", "lost", "whole", "typo", "forgot"} {
				req := request(key)
				req.Resume = true
				_, _, err := idemkv.DoValue(t.Context(), store, req, func(ctx context.Context, a *idemkv.Attempt) (string, error) {
					_, _ = idemkv.Step(ctx, a, "reserve", func(context.Context) (string, error) { return "r", nil })
					return idemkv.Step(ctx, a, "charge", func(context.Context) (string, error) { return "", io.EOF })
				})
				require.ErrorIs(t, err, idemkv.ErrIndeterminate)
			}
		})
		serviceShift.Store(0)
		s := d.sheet()
		require.Equal(t, "charge", s.row("paid")[s.column("unknown_steps")])
		file := s.with("paid", "outcome", "complete", "step", "charge", "result", `"ch_1"`).
			with("lost", "outcome", "void", "step", "charge").with("whole", "outcome", "void").
			with("typo", "outcome", "void", "step", "chrage").with("forgot", "outcome", "complete", "result", "1").saved(',')
		want := func(done string) map[string]string {
			return map[string]string{"paid": done, "lost": done, "whole": done, "typo": "refused invalid", "forgot": "refused invalid"}
		}
		require.Equal(t, want("would resolve"), d.apply(exitRefused, file, "--dry-run"))
		require.Equal(t, want("resolved"), d.apply(exitRefused, file))
		require.Equal(t, want("already so"), d.apply(exitRefused, file))
		require.Equal(t, "refused contradicted", d.apply(exitRefused, s.with("paid", "outcome", "void", "step", "charge").saved(','))["paid"])
	})
}

func TestFilesAsSpreadsheetsSaveThem(t *testing.T) {
	sh, engine := frozen(t, "café", "b")
	s := sh.sheet().with("café", "outcome", " Completed ", "result", `{"to":"Zoë"}`, "reason", "geprüft")
	plain := s.saved(',')
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s.saved('\t'))
	windows, _ := charmap.Windows1252.NewEncoder().String(s.saved(';'))
	reversed := s.without()
	for _, row := range reversed {
		slices.Reverse(row)
	}
	want := map[string]string{"café": "would resolve", "b": "blank"}
	for _, file := range []string{
		"\ufeff" + plain, utf16, "sep=;\r\n" + s.saved(';'), strings.ReplaceAll(plain, "\n", "\r"), reversed.saved(','),
		strings.ReplaceAll(plain, "\n", ",,\r\n") + ",,,\r\n\r\n", "Outage\n\n" + plain, s.without("key", "scope", "attempt").saved(','),
		strings.Replace(plain, "outcome", " OutCome ", 1), "note," + strings.ReplaceAll(plain, "\n2", "\nseen,2"),
		s.with("café", "key", "caf?").saved(','), s.with("café", "key", "cafe\u0301").saved(','),
	} {
		require.Equal(t, want, sh.apply(exitOK, file, "--dry-run"), "%q", file)
	}
	require.Contains(t, sh.exits(exitUsage, "resolve", "--file", sh.file("f", windows)).stderr, "--encoding windows-1252")
	sh.apply(exitOK, windows, "--encoding", "windows-1252")
	rec, err := engine.Get(t.Context(), scope, "café")
	require.NoError(t, err)
	require.Equal(t, `{"to":"Zoë"}`, string(rec.Result.Body))
	require.Equal(t, idemkv.Resolution{Actor: "on-call", Reason: "geprüft"}, rec.Resolution)

	lines := strings.Replace(sh.ok("unresolved", "--format", "jsonl"), `"outcome":""`, `"outcome":"fail","result":{"body":"{}"}`, 1)
	require.Equal(t, map[string]string{"b": "resolved"}, sh.apply(exitOK, lines))
}

func TestAMalformedFileChangesNothing(t *testing.T) {
	sh, _ := frozen(t, "key-a", "key-b", "key-c")
	s := sh.sheet().with("key-a", "outcome", "complete", "no_result", "TRUE", "reason", "two\nlines")
	b := func(cells ...string) sheet {
		return s.with("key-b", append([]string{"outcome", "complete"}, cells...)...)
	}
	for want, file := range map[string]string{
		"row 3: outcome must be":                 b("outcome", "paid").saved(','),
		"row 3: complete needs either":           b().saved(','),
		"curly quotes":                           b("result", `{“card”:“`+payload+`”}`).saved(','),
		"row 3: result is a number":              b("result", "1.23457E+15").saved(','),
		"row 3: reason holds the error":          b("reason", "#N/A").saved(','),
		"row 3: its key is not":                  b("key", "key-c").saved(','),
		"row 3: its reference is not":            b("reference", "order-key-c").saved(','),
		"row 3: its attempt is not":              b("attempt", "2-abc").saved(','),
		"row 3: the id is missing":               b("id", "").saved(','),
		"row 3: the id was changed":              b("id", strings.Replace(s.row("key-b")[s.column("id")], "id1aaaa", "id1aaab", 1)).saved(','),
		"row 5: row 2 is about the same record,": append(s.without(), s.with("key-a", "outcome", "fail").row("key-a")).saved(','),
		"row 6: extraneous or missing":           s.saved(',') + "\n\"open",
		"no column is headed id":                 s.without("id").saved(','),
		"is a workbook":                          "PK\x03\x04\x14\x00",
		"row 1: the line is not one JSON":        `{"key":` + payload + "}",
	} {
		stderr := sh.exits(exitUsage, "resolve", "--file", sh.file("f", file), "--reason", "r").stderr
		require.Contains(t, stderr, want)
		require.NotRegexp(t, "key-[abc]|"+payload, stderr)
	}
	sh.exits(exitUsage, "resolve", "--file", sh.file("f", s.saved(',')), "--outcome", "void")
	sh.exits(exitUsage, deployment{shell: sh}.resolving("key-a", "complete", "--no-result", "--dry-run")...)
	require.Len(t, sh.sheet(), 4)

	twice := append(s.without(), s.row("key-a")).saved(',')
	require.Contains(t, sh.exits(exitOK, "resolve", "--file", sh.file("f", twice)).stderr, "Rows: 4, resolved: 1, repeated: 1, blank: 2.")
}

func TestAnAlteredKeyNamesNoOtherRecord(t *testing.T) {
	sh, engine := frozen(t, "007", "7", "1000000000000001", "1000000000000002", "3-4", " x", "x")
	s := sh.sheet()
	require.Equal(t, s.row("'007")[s.column("attempt")], s.row("'7")[s.column("attempt")])
	for key, other := range map[string]string{"'1000000000000001": "1000000000000002", "'3-4": "3-5", "'007": "8"} {
		require.Contains(t, sh.exits(exitUsage, "resolve", "--file", sh.file("f", s.with(key, "outcome", "void", "key", other).saved(','))).stderr, "its key is not")
	}
	for exported, altered := range map[string]string{"'007": "7", "'1000000000000001": "1E+15", "'3-4": "04-Mar", `" x"`: `" x"`} {
		s = s.with(exported, "outcome", "complete", "no_result", "x", "key", altered)
	}
	// Without the references, nothing shows which of two rows the operator took for 7.
	require.Equal(t, "malformed", sh.apply(exitUsage, s.without("reference", "request_id").saved(','))["007"])
	sh.apply(exitOK, s.saved(','))
	for key, settled := range map[string]bool{"007": true, "7": false, "1000000000000001": true, "1000000000000002": false, "3-4": true, " x": true, "x": false} {
		rec, err := engine.Get(t.Context(), scope, key)
		require.NoError(t, err)
		require.Equal(t, settled, rec.State.Settled(), key)
	}
}

func TestNoExportedCellIsAFormula(t *testing.T) {
	sh, _ := frozen(t, "=1+1", "+1", "-1", "@SUM(1)", "a;=1", "a,=1", "a\t=1", "a\n=1", "a =1", `a;"=1`, "a|-1", "＝1", "\x1b[2J\xff")
	s := sh.sheet()
	for _, row := range s[1:] {
		row[s.column("outcome")], row[s.column("result")] = "complete", "{}"
	}
	dryRun := []string{"resolve", "--file", sh.file("f", s.saved(',')), "--reason", "r", "--dry-run"}
	require.NotContains(t, sh.ok(dryRun...), "\x1b")
	for _, format := range []string{"csv", "jsonl"} {
		for _, text := range []string{sh.ok("unresolved", "--format", format), sh.ok(append(dryRun, "--format", format)...)} {
			require.NotRegexp(t, `[\n,;\t |:"][=+\-@＝]|\x1b`, text)
		}
	}
}

func TestUnresolvedFilters(t *testing.T) {
	everywhere(t, nil, func(t *testing.T, d deployment) {
		d.putAt(-3*time.Hour, abandoned("old"))
		d.putAt(0, abandoned("new", "http-new"))
		for flags, want := range map[string]string{"--until 2h": "old", "--since 2h --operation charge": "new"} {
			s := d.sheet(strings.Fields(flags)...)
			require.Len(t, s, 2)
			require.Equal(t, want, s[1][s.column("key")])
		}
		require.Contains(t, d.exits(exitOK, "unresolved", "--operation", "typo").stderr, "left out by --operation, --since or --until: 3")
	})
}

func TestApplyAgainAfterALostAnswer(t *testing.T) {
	engine := openEngine(t, t.TempDir(), idemkv.Options{})
	handler := adminHandler(t, engine)
	var batches atomic.Int64
	sh := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if path.Base(r.URL.Path) == admin.VerbResolveMany && batches.Add(1) == 2 {
			handler.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		handler.ServeHTTP(w, r)
	}))
	for i := range 3 {
		require.NoError(t, put(t.Context(), engine, fmt.Sprint("k", i), idemkv.Abandon))
	}
	s := sh.sheet()
	for _, row := range s[1:] { // each fills a batch
		row[s.column("outcome")], row[s.column("result")] = "complete", `"`+strings.Repeat("x", admin.BatchBytes)+`"`
	}
	require.Equal(t, map[string]string{"k0": "resolved", "k1": "unknown unavailable", "k2": "not tried"}, sh.apply(exitUnavailable, s.saved(',')))
	require.Equal(t, map[string]string{"k0": "already so", "k1": "already so", "k2": "resolved"}, sh.apply(exitOK, s.saved(',')))
}

func TestQuarantinedRecordsInAFile(t *testing.T) {
	onDamagedStores(t, damageTwoBlocks, func(t *testing.T, d deployment) {
		file := d.sheet().with("http-paid", "outcome", "void").with("open", "outcome", "void", "allow_rerun", "yes").saved(',')
		for _, run := range [][]string{{"would resolve", "--dry-run"}, {"resolved"}, {"already so"}} {
			statuses := d.apply(exitRefused, file, run[1:]...)
			require.Equal(t, "refused invalid", statuses["http-paid"])
			require.Equal(t, run[0], statuses["open"])
		}
		d.retryGets("http-paid", idemkv.ErrQuarantined)
	})
}
