package bulk

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/idemkv/idemkv/internal/admin"
)

// separators are those that spreadsheets save with. The right one is that under which a row has the headings.
const separators = ",;\t|"

// maxTitleRows is how many rows of titles and notes may stand above the headings.
const maxTitleRows = 50

func readCSV(text string) (File, error) {
	if first, rest, _ := strings.Cut(text, "\n"); strings.HasPrefix(strings.ToLower(strings.TrimPrefix(first, `"`)), "sep=") {
		text = rest // a spreadsheet does not count this line as a row
	}
	for _, separator := range separators {
		s := newSheet(text, separator)
		for range maxTitleRows + 1 {
			cells, err := s.next()
			if errors.Is(err, io.EOF) {
				break
			}
			if countKnown(cells) > 1 {
				return s.readBelow(cells)
			}
		}
	}
	return File{}, errors.New("no row has the headings id and outcome; start from the file that `idemkv unresolved --format csv` writes, and keep its first row")
}

// columnOf returns the column that a heading names, or "".
func columnOf(heading string) string {
	heading = fold(heading)
	if i := slices.IndexFunc(allColumns, func(column string) bool { return fold(column) == heading }); i >= 0 {
		return allColumns[i]
	}
	return ""
}

func countKnown(headings []string) (n int) {
	for _, heading := range headings {
		if columnOf(heading) != "" {
			n++
		}
	}
	return n
}

// A sheet reads CSV, and numbers its rows as a spreadsheet does: an empty line counts, and a line break in a cell does not.
type sheet struct {
	reader        *csv.Reader
	number        int
	breaksInCells int
}

func newSheet(text string, separator rune) *sheet {
	reader := csv.NewReader(strings.NewReader(text))
	reader.Comma, reader.FieldsPerRecord = separator, -1
	reader.TrimLeadingSpace = separator != '\t' // it would swallow the tabs of empty cells
	return &sheet{reader: reader}
}

func (s *sheet) next() ([]string, error) {
	cells, err := s.reader.Read()
	if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
		return nil, fmt.Errorf("row %d: %w; a cell with quotes must be in quotes, with its own doubled", syntax.StartLine-s.breaksInCells, syntax.Err)
	} else if err != nil {
		return nil, err
	}
	line, _ := s.reader.FieldPos(0)
	s.number = line - s.breaksInCells
	for _, cell := range cells {
		s.breaksInCells += strings.Count(cell, "\n")
	}
	return cells, nil
}

func (s *sheet) readBelow(headings []string) (file File, err error) {
	positions := make(map[string]int)
	for i, heading := range headings {
		column := columnOf(heading)
		switch _, seen := positions[column]; {
		case seen:
			return file, fmt.Errorf("row %d: two columns are headed %s", s.number, column)
		case column != "":
			positions[column] = i
		case hasText(heading):
			file.IgnoredColumns = append(file.IgnoredColumns, heading)
		}
	}
	if _, ok := positions[colID]; !ok {
		return file, fmt.Errorf("row %d: no column is headed id; keep that column of the export, since a spreadsheet can turn a key into another record's", s.number)
	}
	if _, ok := positions[colOutcome]; !ok {
		return file, fmt.Errorf("row %d: no column is headed outcome", s.number)
	}
	for {
		cells, err := s.next()
		switch {
		case errors.Is(err, io.EOF):
			return file, nil
		case err != nil:
			return file, err
		case slices.ContainsFunc(cells, hasText) && !slices.Equal(cells, headings): // exports that were joined repeat their headings
			file.Rows = append(file.Rows, csvRow{positions, cells}.parse(s.number, len(headings)))
		}
	}
}

func hasText(cell string) bool { return strings.TrimSpace(cell) != "" }

type csvRow struct {
	positions map[string]int
	cells     []string
}

// cell is empty if the row or the file lacks the column.
func (c csvRow) cell(column string) string {
	if i, ok := c.positions[column]; ok && i < len(c.cells) && hasText(c.cells[i]) {
		return c.cells[i]
	}
	return ""
}

func (c csvRow) parse(number, width int) Row {
	row := newRow(number, c.cell(colID), c.cell(colOutcome))
	for i, column := range nameColumns {
		row.shown[i] = bare(c.cell(column))
	}
	if len(c.cells) > width && slices.ContainsFunc(c.cells[width:], hasText) {
		row.reject(errors.New("it has more cells than there are headings; a cell that holds the separator must be in quotes"))
	} else if row.pending() {
		if err := c.fill(&row.Item.Resolution); err != nil {
			row.reject(err)
		}
	} else if row.Result.Status == StatusBlank && slices.ContainsFunc(findingColumns, func(column string) bool { return c.cell(column) != "" }) {
		row.Result.Detail = "it has no outcome, though other cells are filled in"
	}
	return row
}

// formulaError matches what a spreadsheet saves for a formula that failed, such as a lookup in the provider's report.
var formulaError = regexp.MustCompile(`^(#N/A|#[A-Z/0]+[!?]|Err:\d{3})$`)

// fill reads the cells that the operator has filled in.
func (c csvRow) fill(r *admin.Resolution) error {
	for _, column := range findingColumns {
		if cell := c.cell(column); isGarbled(cell) {
			return fmt.Errorf("%s: %w", column, errEncoding)
		} else if formulaError.MatchString(cell) {
			return fmt.Errorf("%s holds the error of a formula", column)
		}
	}
	r.Reason, r.Step = c.cell(colReason), admin.Name(bare(c.cell(colStep)))
	var asGiven bool
	err := cmp.Or(c.flag(colNoResult, &r.NoResult), c.flag(colAllSteps, &r.AllSteps), c.flag(colAllowRerun, &r.AllowRerun), c.flag(colAsGiven, &asGiven))
	if err != nil {
		return err
	}
	if r.Result, err = c.result(); r.Result != nil {
		r.Result.AsGiven = asGiven
	}
	return err
}

func (c csvRow) flag(column string, value *bool) error {
	switch strings.ToLower(bare(c.cell(column))) {
	case "yes", "y", "true", "x", "1":
		*value = true
	case "no", "n", "false", "0", "":
	default:
		return fmt.Errorf("%s must be yes, no or empty", column)
	}
	return nil
}

var (
	// statusForm allows the decimals of a column that is formatted as a number.
	statusForm = regexp.MustCompile(`^([1-9]\d\d)([.,]0+)?$`)
	// roundedNumber matches what a spreadsheet leaves of a number with over 15 digits. It is valid JSON.
	roundedNumber = regexp.MustCompile(`^-?(\d([.,]\d+)?E[+-]\d+|\d{15}0+)$`)
)

func (c csvRow) result() (*admin.Result, error) {
	body, mediaType, status := c.cell(colResult), bare(c.cell(colType)), bare(c.cell(colHTTPStatus))
	headers, err := admin.ParseHeaders(slices.DeleteFunc(strings.Split(c.cell(colHeaders), "\n"), func(line string) bool { return !hasText(line) }))
	switch failure := strings.TrimSpace(c.cell(colFailureReason)); {
	case err != nil:
		return nil, err
	case roundedNumber.MatchString(strings.TrimSpace(body)):
		return nil, errors.New("result is a number that the spreadsheet may have rounded; if it is right, use JSON Lines for this row")
	case failure != "" && (mediaType != "" || status != "" || headers != nil):
		return nil, errors.New("failure_reason is for DoValue, and takes no type, headers or http_status")
	case failure != "":
		result, err := admin.FailureResult(failure, body)
		return result, withQuoteHint(err, body)
	case body == "" && status == "" && (mediaType != "" || headers != nil):
		return nil, errors.New("type and headers need a result or an http_status")
	case body == "" && status == "":
		return nil, nil
	}
	result := &admin.Result{Type: admin.Name(mediaType), Body: admin.Opaque(body), Headers: headers}
	if status != "" {
		match := statusForm.FindStringSubmatch(status)
		if match == nil {
			return nil, errors.New("http_status must be three digits, such as 201")
		}
		result.Status, _ = strconv.Atoi(match[1])
	}
	return result, nil
}
