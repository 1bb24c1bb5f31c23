package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv/cmd/idemkv/internal/bulk"
	"github.com/idemkv/idemkv/internal/admin"
)

// This file has the forms of unresolved and resolve that work with a file of records.

type fileFlags struct {
	File     string      `group:"Many records" placeholder:"FILE" help:"A file from unresolved --format with its outcomes filled in, or - for standard input."`
	DryRun   bool        `group:"Many records" help:"Show what would become of each row, and change nothing."`
	Format   bulk.Format `group:"Many records" placeholder:"csv|jsonl" help:"Print the rows' results in this form, and not as a table."`
	Encoding string      `group:"Many records" placeholder:"NAME" help:"The file's encoding, such as windows-1252, if it is not UTF-8 and has no byte order mark."`
}

const fileHelp = `To resolve many records, export them, fill in the columns that are named like these flags, and keep the id column. Rows without an outcome are skipped. If a row is malformed, nothing changes and the exit code is 2. If the store refuses some rows, the others are applied and the exit code is 4. A file can be applied again. Its limit is 256 MiB.

    idemkv unresolved --since 6h --format csv > outage.csv
    idemkv resolve --file outage.csv --reason "incident 88" --dry-run
    idemkv resolve --file outage.csv --reason "incident 88" --format csv > results.csv`

func (a *app) checkFormat(format bulk.Format) error {
	if a.JSON && format != "" {
		return usage("give --json or --format, not both")
	}
	return nil
}

// exportBacklog prints a search as a file to fill in, in the order of the table.
func (a *app) exportBacklog(format bulk.Format, search admin.Search) (admin.Summary, error) {
	listedAt := time.Now()
	var records []admin.Record
	bar := a.progress("searching", unknownTotal, progressbar.OptionShowCount())
	summary, err := search(func(rec admin.Record) error {
		_ = bar.Add(1)
		records = append(records, rec)
		return nil
	})
	if bar.Close(); err != nil {
		return summary, err
	}
	slices.SortFunc(records, func(a, b admin.Record) int {
		return cmp.Or(cmp.Compare(a.State, b.State), a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.Scope, b.Scope), cmp.Compare(a.Key, b.Key))
	})
	if summary.More {
		note(fmt.Sprintf("More than these %d records match. Narrow the search, or leave out --limit.", summary.Count))
	}
	return summary, bulk.Export(os.Stdout, format, records, listedAt)
}

func (c *resolveCommand) applyFile(ctx context.Context, a *app) error {
	if err := a.checkFormat(c.Format); err != nil {
		return err
	}
	if a.JSON {
		c.Format = bulk.JSONLines
	}
	rows, err := c.readRows()
	if err != nil {
		return err
	}
	if err := malformedRows(rows); err != nil {
		if c.Format != "" { // the message lists only the first few
			return errors.Join(err, bulk.WriteResults(os.Stdout, c.Format, rows))
		}
		return err
	}
	intent := toChange
	if c.DryRun {
		intent = toRead
	}
	return c.use(ctx, a, intent, func(s admin.Service) error {
		bar := a.progress("resolving", int64(max(len(rows), 1)), progressbar.OptionShowCount())
		stopped := bulk.Apply(ctx, s, rows, c.DryRun, func(done int) { _ = bar.Set(done) })
		bar.Close()
		printErr := printResults(c.Format, rows)
		note(summarize(rows, c.DryRun))
		if stopped != nil && !c.DryRun {
			note("The run has stopped early. It is safe to apply the same file again.")
		}
		return cmp.Or(stopped, printErr, refusedRows(rows))
	})
}

func (c *resolveCommand) readRows() ([]bulk.Row, error) {
	data, err := readInput("--file", c.File, bulk.MaxFileBytes)
	if err != nil {
		return nil, err
	}
	file, err := bulk.Read(data, bulk.ReadOptions{Encoding: c.Encoding, Reason: c.Reason})
	if err != nil {
		return nil, usage("%w", err)
	}
	if len(file.IgnoredColumns) > 0 {
		note(fmt.Sprintf("These columns are ignored: %.40q.", file.IgnoredColumns))
	}
	return file.Rows, nil
}

// maxListedRows keeps a mistake that was filled down from flooding the terminal.
const maxListedRows = 20

func malformedRows(rows []bulk.Row) error {
	var lines []string
	for i := range rows {
		if row := &rows[i]; row.Result.Status == bulk.StatusMalformed {
			lines = append(lines, fmt.Sprintf("row %d: %s", row.Number, row.Report().Detail))
		}
	}
	count := len(lines)
	if count == 0 {
		return nil
	}
	if count > maxListedRows {
		lines = append(lines[:maxListedRows], "For all of them, add --format csv.")
	}
	return usage("nothing was changed. Malformed rows: %d.\n%s", count, strings.Join(lines, "\n"))
}

func refusedRows(rows []bulk.Row) error {
	i := slices.IndexFunc(rows, func(row bulk.Row) bool { return row.Result.Status == admin.StatusRefused })
	if i < 0 {
		return nil
	}
	return fmt.Errorf("%w; the first is row %d: %s", errRowsRefused, rows[i].Number, rows[i].Report().Detail)
}

var errRowsRefused = errors.New("some rows are refused")

func printResults(format bulk.Format, rows []bulk.Row) error {
	if format != "" {
		return bulk.WriteResults(os.Stdout, format, rows)
	}
	out := bufio.NewWriter(os.Stdout) // keeps its first error for Flush
	table := newTable(out)
	fmt.Fprintln(table, "ROW\tSTATUS\tSTATE\tSCOPE\tKEY\tDETAIL")
	for i := range rows {
		r := rows[i].Report()
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\n", r.Row, cell(r.Status), cell(r.State), cell(r.Scope), cell(r.Key), cmp.Or(printableText(r.Detail), "-"))
	}
	table.Flush()
	return out.Flush()
}

func summarize(rows []bulk.Row, dryRun bool) string {
	counts := make(map[admin.Status]int)
	for i := range rows {
		counts[cmp.Or(rows[i].Result.Status, admin.StatusNotTried)]++
	}
	parts := []string{fmt.Sprintf("Rows: %d", len(rows))}
	for _, status := range []admin.Status{
		admin.StatusResolved, admin.StatusWouldResolve, admin.StatusAlready, admin.StatusRefused,
		admin.StatusUnknown, admin.StatusNotTried, bulk.StatusRepeated, bulk.StatusBlank,
	} {
		if counts[status] > 0 {
			parts = append(parts, fmt.Sprintf("%s: %d", status, counts[status]))
		}
	}
	if dryRun {
		return strings.Join(parts, ", ") + ". This was a dry run, and nothing was changed."
	}
	return strings.Join(parts, ", ") + "."
}
