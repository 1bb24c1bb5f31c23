package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// books stands in for the providers. It is the path of a file with a line for each effect.
type books string

func entryOf(effect, order string) string { return fmt.Sprintf("%s of %q", effect, order) }

func (b books) do(ctx context.Context, effect, order string) (string, error) {
	if id, err := b.lookUp(ctx, effect, order); err != nil || id != "" && effect == "reserve" {
		return id, err
	}
	f, err := os.OpenFile(string(b), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return "", err
	}
	id := entryOf(effect, order)
	_, err = fmt.Fprintln(f, id)
	return id, errors.Join(err, f.Sync(), f.Close())
}

func (b books) lookUp(_ context.Context, effect, order string) (string, error) {
	entries, err := b.entries()
	if id := entryOf(effect, order); slices.Contains(entries, id) {
		return id, nil
	}
	return "", err
}

func (b books) entries() ([]string, error) {
	text, err := os.ReadFile(string(b))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' }), err
}
