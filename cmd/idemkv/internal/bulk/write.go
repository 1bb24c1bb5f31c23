package bulk

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idemkv/idemkv/internal/admin"
)

// The columns of a CSV file.
const (
	colCreated      = "created"
	colState        = "state"
	colOperation    = "operation"
	colScope        = "scope"
	colKey          = "key"
	colAttempt      = "attempt"
	colReference    = "reference"
	colRequestID    = "request_id"
	colUnknownSteps = "unknown_steps"

	colOutcome       = "outcome"
	colReason        = "reason"
	colResult        = "result"
	colHTTPStatus    = "http_status"
	colNoResult      = "no_result"
	colType          = "type"
	colHeaders       = "headers"
	colFailureReason = "failure_reason"
	colStep          = "step"
	colAllSteps      = "all_steps"
	colAllowRerun    = "allow_rerun"
	colAsGiven       = "as_given"

	colID = "id"
)

var (
	findingColumns = []string{
		colOutcome, colReason, colResult, colHTTPStatus, colNoResult, colType, colHeaders,
		colFailureReason, colStep, colAllSteps, colAllowRerun, colAsGiven,
	}
	// The findings stand between the names and the id. A sort that moves one side
	// of the sheet away from the findings then parts the names from the id too, which shows.
	allColumns = slices.Concat([]string{colCreated, colState, colOperation}, nameColumns[:], []string{colUnknownSteps}, findingColumns, []string{colID})
)

// Export writes records, which were all unresolved at listedAt, as a file to fill in.
func Export(w io.Writer, format Format, records []admin.Record, listedAt time.Time) error {
	if format == JSONLines {
		return writeLines(w, records, func(rec *admin.Record) jsonRow {
			id := rowID{namesOf(rec), listedAt}
			return jsonRow{
				Resolution: admin.Resolution{Identity: rec.Identity, Attempt: rec.Attempt},
				CreatedAt:  rec.CreatedAt, State: rec.State.String(), Operation: rec.Operation, Reference: rec.Reference,
				RequestID: admin.Name(id.names[atRequestID]), UnknownSteps: unknownSteps(rec), ID: id.String(),
			}
		})
	}
	return writeCSV(w, allColumns, records, func(rec *admin.Record) []string {
		id := rowID{namesOf(rec), listedAt}
		cells := []string{rec.CreatedAt.Format(time.RFC3339), rec.State.String(), nameCell(string(rec.Operation))}
		for _, name := range id.names {
			cells = append(cells, nameCell(name))
		}
		var steps []string
		for _, step := range unknownSteps(rec) {
			steps = append(steps, admin.Printable(step))
		}
		cells = append(cells, textCell(strings.Join(steps, ", ")))
		return slices.Concat(cells, make([]string, len(findingColumns)), []string{id.String()})
	})
}

func unknownSteps(rec *admin.Record) (steps []admin.Name) {
	for _, step := range rec.Steps {
		if !step.State.Settled() {
			steps = append(steps, step.Name)
		}
	}
	return steps
}

// A Report is a row's result as it is shown.
type Report struct {
	Row    int          `json:"row"`
	Status admin.Name   `json:"status"`
	State  admin.Name   `json:"state,omitzero"`
	Scope  admin.Name   `json:"scope,omitzero"`
	Key    admin.Name   `json:"key,omitzero"`
	Code   admin.Name   `json:"code,omitzero"`
	Detail admin.Opaque `json:"detail,omitzero"`
}

// Report returns what became of the row.
func (r *Row) Report() Report {
	report := Report{
		Row: r.Number, Status: admin.Name(cmp.Or(r.Result.Status, admin.StatusNotTried)), Scope: r.Item.Scope, Key: r.Item.Key,
		Code: admin.Name(r.Result.Code), Detail: admin.Opaque(tidyDetail.Replace(r.Result.Detail)),
	}
	if r.Result.State != nil {
		report.State = admin.Name(r.Result.State.String())
	}
	return report
}

// tidyDetail drops the openings of errors, and names a file's columns in place of the flags for one record.
var tidyDetail = strings.NewReplacer(
	"idemkv: invalid argument: ", "", "idemkv: ", "",
	"noResult (the command's --result-file or --no-result)", colNoResult,
	"allowRerun (the command's --allow-rerun)", colAllowRerun,
	"asGiven (the command's --as-given)", colAsGiven,
	"allSteps (--all-steps)", colAllSteps,
	"Update.AllSteps (the command's --all-steps)", colAllSteps,
	"the command's --http-status", colHTTPStatus,
	" (the command's --step)", "",
)

// WriteResults writes the result of each row.
func WriteResults(w io.Writer, format Format, rows []Row) error {
	if format == JSONLines {
		return writeLines(w, rows, (*Row).Report)
	}
	return writeCSV(w, []string{"row", "status", colState, colScope, colKey, "code", "detail"}, rows, func(row *Row) []string {
		r := row.Report()
		cells := []string{strconv.Itoa(r.Row)}
		for _, text := range []admin.Name{r.Status, r.State, r.Scope, r.Key, r.Code, admin.Name(r.Detail)} {
			cells = append(cells, nameCell(string(text)))
		}
		return cells
	})
}

func writeCSV[T any](w io.Writer, header []string, items []T, cellsOf func(*T) []string) error {
	buffer := bufio.NewWriter(w)        // keeps its first error for Flush
	_, _ = buffer.WriteString("\ufeff") // without it, Excel does not read UTF-8
	out := csv.NewWriter(buffer)
	_ = out.Write(header)
	for i := range items {
		_ = out.Write(cellsOf(&items[i]))
	}
	out.Flush()
	return buffer.Flush()
}

// writeLines escapes the signs of formulas, in case someone opens JSON Lines in a spreadsheet.
// Only strings hold such signs, since no number here is negative.
func writeLines[T, Line any](w io.Writer, items []T, lineOf func(*T) Line) error {
	out := bufio.NewWriter(w) // keeps its first error for Flush
	for i := range items {
		var line strings.Builder
		if err := admin.Encode(&line, lineOf(&items[i])); err != nil {
			return err
		}
		_, _ = out.WriteString(defuse(line.String(), func(sign rune) string { return fmt.Sprintf(`\u%04x`, sign) }))
	}
	return out.Flush()
}
