package main

import (
	"fmt"
	"os"

	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv/internal/admin"
)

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
		if err == nil && len(rows) > 0 {
			err = show(a, rows, writeRows)
		}
	}
	if err == nil && summary.More {
		note(fmt.Sprintf("More than these %d records match, both older and newer ones perhaps. Narrow the search, or pass --limit 0.", summary.Count))
	}
	return summary, err
}
