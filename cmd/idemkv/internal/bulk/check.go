package bulk

import (
	"errors"
	"fmt"
	"strings"

	"github.com/idemkv/idemkv/internal/admin"
)

// check finds all that is wrong with the rows and can be seen without the store.
func check(rows []Row, defaultReason string) {
	for i := range rows {
		if row := &rows[i]; row.pending() {
			if !hasText(row.Item.Reason) {
				row.Item.Reason = defaultReason
			}
			if err := row.check(); err != nil {
				row.reject(err)
			}
		}
	}
	checkLookalikes(rows)
	checkRepeats(rows)
}

func (r *Row) check() error {
	for i, exported := range r.exported() {
		if got := r.shown[i]; got != exported && !couldBecome(exported, got) {
			return fmt.Errorf("its %s is not that of the record in its id; were only some columns sorted, or was a cell edited or filled down?", nameColumns[i])
		}
	}
	err := r.Item.Check()
	if r.Item.Result != nil {
		return withQuoteHint(err, string(r.Item.Result.Body))
	}
	return err
}

// exported returns the row's names as the export had them, for the cells that the row still has.
func (r *Row) exported() (cells names) {
	for i, name := range r.id.names {
		if r.shown[i] != "" {
			cells[i] = bare(nameCell(name))
		}
	}
	return cells
}

// withQuoteHint explains JSON that autocorrection has broken. It is not mended, since a value can hold such quotes by right.
func withQuoteHint(err error, json string) error {
	if err != nil && strings.Contains(err.Error(), "JSON") && strings.ContainsAny(json, "“”„") {
		return fmt.Errorf("%w; it has curly quotes, where JSON needs straight ones", err)
	}
	return err
}

var errLookalike = errors.New("the spreadsheet has altered its names, so that it reads like another record's row, which has a different finding; " +
	"export again, and import the columns as text")

// checkLookalikes refuses an altered row that reads like another record's, as when 007 has become 7 and
// no reference tells the two apart. The id is sure, but the operator may have meant the other record.
// That does not matter if both have the same finding.
func checkLookalikes(rows []Row) {
	groups := make(map[names][]*Row)
	for i := range rows {
		if row := &rows[i]; row.Item.Key != "" {
			shown, exported := row.shown.forProvider(), row.exported().forProvider()
			groups[shown] = append(groups[shown], row)
			if exported != shown {
				groups[exported] = append(groups[exported], row)
			}
		}
	}
	var doubtful []*Row
	for look, group := range groups {
		mixed, agreed := false, true
		for _, row := range group[1:] {
			mixed = mixed || row.Item.Identity != group[0].Item.Identity
			agreed = agreed && row.Item.Agrees(&group[0].Item.Resolution)
		}
		if !mixed || agreed {
			continue
		}
		// An intact row is in doubt too, if an altered one now reads the same.
		altered := false
		for _, row := range group {
			altered = altered || row.shown.forProvider() == look && row.exported().forProvider() != look
		}
		for _, row := range group {
			if altered && row.shown.forProvider() == look && row.pending() {
				doubtful = append(doubtful, row)
			}
		}
	}
	for _, row := range doubtful {
		row.reject(errLookalike)
	}
}

// checkRepeats leaves one row to apply for each record.
func checkRepeats(rows []Row) {
	firsts := make(map[admin.Identity]*Row)
	for i := range rows {
		row := &rows[i]
		if !row.pending() {
			continue
		}
		switch first := firsts[row.Item.Identity]; {
		case first == nil:
			firsts[row.Item.Identity] = row
		case first.Item.Attempt != row.Item.Attempt:
			row.reject(fmt.Errorf("row %d names another attempt of the same record; keep the row of the later export", first.Number))
		case first.Item.Step != row.Item.Step:
			row.reject(fmt.Errorf("row %d is about another step of the same record; a finding renames the attempt, so apply one, and export again for the next", first.Number))
		case !first.Item.Agrees(&row.Item.Resolution):
			row.reject(fmt.Errorf("row %d is about the same record, and disagrees", first.Number))
		default:
			row.Result = admin.ItemResult{Status: StatusRepeated, Detail: fmt.Sprintf("see row %d", first.Number)}
		}
	}
}
