package admin

import (
	"bufio"
	"errors"
	"io"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A listing is {"records": [...], "summary": {...}}, written and read a record at
// a time. It is one JSON value, so that a part of it cannot pass for the whole.

// WriteListing runs a search and writes its listing. After an error it has
// written nothing, or something that is not JSON.
func WriteListing(w io.Writer, search Search) (Summary, error) {
	out := bufio.NewWriterSize(w, 64<<10) // keeps its first error for later calls
	enc := jsontext.NewEncoder(out, jsonOptions)
	_, _ = out.WriteString(`{"records":[` + "\n")
	separator := ""
	summary, err := search(func(rec Record) error {
		_, _ = out.WriteString(separator)
		separator = ","
		return json.MarshalEncode(enc, &rec)
	})
	if err != nil {
		return summary, err
	}
	_, _ = out.WriteString(`],"summary":`)
	if err := json.MarshalEncode(enc, &summary); err != nil {
		return summary, err
	}
	_, _ = out.WriteString("}\n")
	return summary, out.Flush()
}

func readListing(r io.Reader, each func(Record) error) (summary Summary, err error) {
	dec := jsontext.NewDecoder(bufio.NewReaderSize(r, 64<<10), jsonOptions)
	if err := expect(dec, "{", "records", "["); err != nil {
		return summary, err
	}
	for dec.PeekKind() != ']' {
		var rec Record
		if err := json.UnmarshalDecode(dec, &rec); err != nil {
			return summary, unreadable(err)
		}
		if err := each(rec); err != nil {
			return summary, err
		}
	}
	if err := expect(dec, "]", "summary"); err != nil {
		return summary, err
	}
	return summary, unreadable(json.UnmarshalDecode(dec, &summary))
}

func expect(dec *jsontext.Decoder, tokens ...string) error {
	for _, want := range tokens {
		got, err := dec.ReadToken()
		if err == nil && got.String() != want {
			err = errors.New("it is not a listing")
		}
		if err != nil {
			return unreadable(err)
		}
	}
	return nil
}
