package bulk

import (
	"errors"
	"strings"
	"time"

	"github.com/idemkv/idemkv/internal/admin"
)

// A jsonRow is a line of JSON Lines: a resolution as the admin API takes it, with an id and a description of its record.
type jsonRow struct {
	admin.Resolution
	CreatedAt    time.Time    `json:"createdAt"`
	State        string       `json:"state"`
	Operation    admin.Name   `json:"operation,omitzero"`
	Reference    admin.Name   `json:"reference,omitzero"`
	RequestID    admin.Name   `json:"requestId,omitzero"`
	UnknownSteps []admin.Name `json:"unknownSteps,omitempty"`
	ID           string       `json:"id"`
}

func readLines(text string) (rows []Row) {
	number := 0
	for line := range strings.Lines(text) {
		if number++; strings.TrimSpace(line) != "" {
			rows = append(rows, readLine(number, line))
		}
	}
	return rows
}

func readLine(number int, line string) Row {
	var given jsonRow
	if err := admin.DecodeRequest([]byte(line), &given); err != nil {
		row := Row{Number: number}
		row.reject(withQuoteHint(errors.New(strings.Replace(err.Error(), "the body", "the line", 1)), line))
		return row
	}
	row := newRow(number, given.ID, given.Outcome)
	for i, name := range (names{string(given.Scope), string(given.Key), given.Attempt, string(given.Reference), string(given.RequestID)}) {
		row.shown[i] = bare(nameCell(name))
	}
	if !row.pending() {
		return row
	}
	given.Identity, given.Attempt = row.Item.Identity, row.Item.Attempt
	row.Item.Resolution = given.Resolution
	if isGarbled(line) {
		row.reject(errEncoding)
	}
	return row
}
