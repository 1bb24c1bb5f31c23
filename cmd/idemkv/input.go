package main

import (
	"errors"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// openInput takes "-" for standard input. Its errors say what the file is for, and
// leave out the path: people paste a secret where the name of its file belongs.
func openInput(what, path string) (*os.File, error) {
	if path == "-" {
		return os.Stdin, nil
	}
	if err := checkPath(what, path); err != nil {
		return nil, err
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, usage("cannot open %s: %w", what, errors.Unwrap(err))
	}
	return f, nil
}

func readInput(what, path string, limit int64) ([]byte, error) {
	f, err := openInput(what, path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err != nil {
		return nil, usage("%w", err)
	}
	if int64(len(data)) > limit {
		return nil, usage("%s is over the limit of %d bytes", path, limit)
	}
	return data, nil
}

// decodeText follows a byte order mark, as Windows tools write one, and leaves other data alone.
func decodeText(data []byte) (string, error) {
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(data))
	return text, err
}
