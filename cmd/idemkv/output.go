package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// show writes to standard output: the answer with --json, and otherwise the text.
func show[Answer any](a *app, answer Answer, text string) error {
	if a.JSON {
		return admin.Encode(os.Stdout, answer)
	}
	_, err := os.Stdout.WriteString(text)
	return err
}

// note writes to standard error. The text can come from a server, so control
// characters are escaped.
func note(text string) {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = printableText(line)
	}
	fmt.Fprintln(os.Stderr, strings.Join(lines, "\n"))
}

// printableText escapes all that is not printable in a line of prose.
func printableText[S ~string](text S) string {
	var safe strings.Builder
	for _, r := range string(text) {
		if strconv.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

const unknownTotal = -1

// progress returns a bar, which the caller closes before it prints anything.
func (a *app) progress(doing string, total int64, options ...progressbar.Option) *progressbar.ProgressBar {
	return progressbar.NewOptions64(total, append(options,
		progressbar.OptionSetDescription(doing), progressbar.OptionSetVisibility(a.Progress),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish(),
	)...)
}

func (a *app) byteProgress(doing string, total int64) *progressbar.ProgressBar {
	return a.progress(doing, total, progressbar.OptionShowBytes(true), progressbar.OptionShowCount())
}

// list prints a search: JSON as the records come, or a table that is sorted.
func (a *app) list(search admin.Search) (summary admin.Summary, err error) {
	if a.JSON && isTerminal(os.Stdout) {
		a.Progress = false // it would overwrite the records
	}
	counted := func(each func(admin.Record) error) (admin.Summary, error) {
		bar := a.progress("searching", unknownTotal, progressbar.OptionShowCount())
		defer bar.Close()
		return search(func(rec admin.Record) error {
			_ = bar.Add(1)
			return each(rec)
		})
	}
	if a.JSON {
		summary, err = admin.WriteListing(os.Stdout, counted)
	} else {
		var rows []row
		summary, err = counted(func(rec admin.Record) error {
			rows = append(rows, rowOf(&rec))
			return nil
		})
		if err == nil {
			err = printRows(rows)
		}
	}
	if err == nil && summary.More {
		note(fmt.Sprintf("More than these %d records match, both older and newer ones perhaps. Narrow the search, or pass --limit 0.", summary.Count))
	}
	return summary, err
}

func newTable(w io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(w, 0, 0, 2, ' ', 0) }

// formatTime gives a form that --since and --until read.
func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func formatBytes(n int64) string { return humanize.IBytes(uint64(n)) }

func cell(name admin.Name) string { return cmp.Or(admin.Printable(name), "-") }

var meanings = map[idemkv.State]string{
	idemkv.StateFree:          "nothing happened, and a retry runs again",
	idemkv.StateInFlight:      "an attempt holds it, and its outcome is not known yet",
	idemkv.StateCompleted:     "the effect happened",
	idemkv.StateFailed:        "it was refused for good",
	idemkv.StateIndeterminate: "the effect may or may not have happened",
	idemkv.StateQuarantined:   "damage has destroyed its outcome, so the effect may have happened",
}

// describeState says what a state means. status is the stored response's, or zero.
func describeState(state idemkv.State, status int) string {
	meaning := meanings[state]
	if state == idemkv.StateCompleted && (status == http.StatusAccepted || status >= http.StatusMultipleChoices) {
		meaning = fmt.Sprintf("the request was answered with %d, which does not say whether the effect happened", status)
	}
	return state.String() + ": " + meaning
}

func formatRecord(rec admin.Record) string {
	var text strings.Builder
	table := newTable(&text)
	line := func(label, value string) { fmt.Fprintf(table, "%s\t%s\n", label, value) }
	line("scope", cell(rec.Scope))
	line("key", cell(rec.Key))
	line("state", describeState(rec.State, rec.HTTPStatus))
	if rec.HTTPStatus != 0 {
		line("HTTP status", strings.TrimSpace(fmt.Sprint(rec.HTTPStatus, " ", http.StatusText(rec.HTTPStatus))))
	}
	if rec.Restored {
		line("restored", "from a backup, which lacks any later attempt, step or checkpoint")
	}
	line("attempt", cell(admin.Name(rec.Attempt)))
	line("operation", cell(rec.Operation))
	line("reference", cell(rec.Reference))
	for _, id := range rec.RequestIDs {
		line("request ID", cell(id))
	}
	for _, step := range rec.Steps {
		state := step.State.String()
		if step.SafeToRepeat && !step.State.Settled() {
			state += ", and safe to repeat"
		}
		line("step", cell(step.Name)+": "+state)
	}
	if rec.State == idemkv.StateIndeterminate && len(rec.Steps) > 0 && !slices.ContainsFunc(rec.Steps, func(s admin.Step) bool { return !s.State.Settled() }) {
		line("step", "none is unknown: the operation waits for a retry to take the rest")
	}
	if by := rec.Resolution; by.Actor != "" {
		line("resolved by", printableText(by.Actor))
		line("reason", cmp.Or(printableText(by.Reason), "erased, or never given"))
	}
	line("created", formatTime(rec.CreatedAt))
	line("updated", formatTime(rec.UpdatedAt))
	if !rec.LeaseUntil.IsZero() {
		line("lease until", formatTime(rec.LeaseUntil))
	}
	if !rec.ExpiresAt.IsZero() {
		line("expires", formatTime(rec.ExpiresAt))
	}
	if rec.HasResult {
		line("result", strings.TrimSpace("stored "+admin.Printable(rec.ResultType)))
	} else if rec.State.Settled() {
		line("result", "erased, or never stored")
	}
	table.Flush()
	return text.String()
}

// A row is a record's line in a table. Sorting keeps these, which are smaller than records.
type row struct {
	quarantined bool
	created     int64
	cells       string
}

func rowOf(rec *admin.Record) row {
	var lastRequest admin.Name
	if n := len(rec.RequestIDs); n > 0 {
		lastRequest = rec.RequestIDs[n-1]
	}
	operation := cell(rec.Operation)
	if rec.HTTPStatus != 0 {
		operation += fmt.Sprintf(" (%d)", rec.HTTPStatus)
	}
	return row{rec.State == idemkv.StateQuarantined, rec.CreatedAt.UnixNano(), strings.Join([]string{
		formatTime(rec.CreatedAt), rec.State.String(), cell(rec.Scope), cell(rec.Key), cell(admin.Name(rec.Attempt)),
		cell(rec.Reference), cell(lastRequest), operation + "\n",
	}, "\t")}
}

// compareRows puts the oldest first, but quarantined records after all others.
func compareRows(a, b row) int {
	switch {
	case a.quarantined == b.quarantined:
		return cmp.Compare(a.created, b.created)
	case a.quarantined:
		return 1
	}
	return -1
}

// rowsPerBlock limits how many rows the table buffers to align its columns.
const rowsPerBlock = 1000

func printRows(rows []row) error {
	if len(rows) == 0 {
		return nil
	}
	slices.SortFunc(rows, compareRows)
	out := bufio.NewWriterSize(os.Stdout, 64<<10) // keeps its first error for Flush
	table := newTable(out)
	fmt.Fprintln(table, "CREATED\tSTATE\tSCOPE\tKEY\tATTEMPT\tREFERENCE\tREQUEST ID\tOPERATION")
	for block := range slices.Chunk(rows, rowsPerBlock) {
		for _, r := range block {
			_, _ = io.WriteString(table, r.cells) // out keeps the error
		}
		table.Flush()
	}
	return out.Flush()
}
