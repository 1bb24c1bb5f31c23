// Package bulk writes the file in which an operator fills in outcomes, reads it back, and applies it.
//
// The file passes through a spreadsheet, which may turn the key 007 into 7, and 7 may be
// another record's key. So no key that a person can read ever selects a record. Each row has
// an id, which holds the record's names and a checksum in a form that spreadsheets leave
// alone. The readable cells are only compared with the id, to find rows that were torn apart.
package bulk

import (
	"errors"

	"github.com/idemkv/idemkv/internal/admin"
)

// MaxFileBytes is room for about half a million rows.
const MaxFileBytes = 256 << 20

// A Format is a kind of file.
type Format string

// The formats.
const (
	CSV       Format = "csv"
	JSONLines Format = "jsonl"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (f *Format) UnmarshalText(text []byte) error {
	if *f = Format(fold(string(text))); *f != CSV && *f != JSONLines {
		return errors.New("must be csv or jsonl")
	}
	return nil
}

// A Row is one row of a file, and what became of it.
type Row struct {
	// Number is the one that a spreadsheet shows, or the line of a JSON Lines file.
	Number int
	// Item is the row's finding, about the record that its id names.
	Item admin.BatchItem
	// Result has no Status while the row is still to be applied.
	Result admin.ItemResult

	id    rowID // zero if it is missing or damaged
	shown names // as the file has them, and empty where it has none
}

// The statuses of rows that never reach the store.
const (
	StatusBlank     admin.Status = "blank"
	StatusRepeated  admin.Status = "repeated"
	StatusMalformed admin.Status = "malformed"
)

func (r *Row) pending() bool { return r.Result.Status == "" }

func (r *Row) reject(err error) {
	r.Result = admin.ItemResult{Status: StatusMalformed, Detail: err.Error()}
}
