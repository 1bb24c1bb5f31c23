package bulk

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/text/encoding/htmlindex"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ReadOptions are what a file cannot tell about itself.
type ReadOptions struct {
	// Encoding is that of a file without a byte order mark. The default is UTF-8.
	Encoding string
	// Reason is for the rows that have none.
	Reason string
}

// A File is what Read has found.
type File struct {
	Rows []Row
	// IgnoredColumns are the headings that mean nothing here. One may be a misspelling.
	IgnoredColumns []string
}

// Read parses and checks a file in either format. It returns an error if it cannot make
// out the rows. A fault in one row makes that row's status StatusMalformed.
func Read(data []byte, opts ReadOptions) (File, error) {
	// These begin .xlsx and .ods files, and .xls files.
	if bytes.HasPrefix(data, []byte("PK\x03\x04")) || bytes.HasPrefix(data, []byte("\xd0\xcf\x11\xe0")) {
		return File{}, errors.New("the file is a workbook, such as .xlsx or .ods; save it as CSV UTF-8")
	}
	encoding, err := htmlindex.Get(cmp.Or(opts.Encoding, "utf-8"))
	if err != nil {
		return File{}, errors.New("--encoding must be the name of one, such as windows-1252 or shift_jis")
	}
	text, _, err := transform.String(unicode.BOMOverride(encoding.NewDecoder()), string(data))
	if err != nil {
		return File{}, fmt.Errorf("decoding the file: %w", err)
	}
	if strings.Contains(text, "\x00") {
		return File{}, errors.New("the file is not text, or is UTF-16 without a byte order mark; save it as CSV UTF-8, or add --encoding utf-16le")
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)

	var file File
	switch start := strings.TrimSpace(text); {
	case start == "":
		err = errors.New("the file is empty")
	case start[0] == '[':
		err = errors.New("the file is a JSON array; write one object on each line, as `jq -c '.[]'` does")
	case start[0] == '{':
		file.Rows = readLines(text)
	default:
		file, err = readCSV(text)
	}
	if err != nil {
		return File{}, err
	}
	check(file.Rows, opts.Reason)
	return file, nil
}

// errEncoding is for text in which the decoder has replaced some bytes. Storing it would garble a result for good.
var errEncoding = errors.New("it has text that is not UTF-8; save the file as CSV UTF-8, or name its encoding, as in --encoding windows-1252")

func isGarbled(text string) bool { return strings.Contains(text, "\uFFFD") }

// newRow starts a row. One without an outcome is blank, whatever else it holds.
func newRow(number int, id, outcome string) Row {
	row := Row{Number: number}
	var err error
	row.id, err = parseID(id)
	row.Item.Identity, row.Item.Attempt, row.Item.ListedAt = row.id.identity(), row.id.names[atAttempt], row.id.listedAt
	if row.Item.Outcome = bare(outcome); row.Item.Outcome == "" {
		row.Result.Status = StatusBlank
	} else if err != nil {
		row.reject(err)
	}
	return row
}
