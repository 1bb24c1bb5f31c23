package main

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// An entry is a customer or a loan.
type entry struct {
	ID       string `json:"id"`
	Partner  string `json:"partner"`
	Name     string `json:"name,omitempty"`
	Customer string `json:"customer,omitempty"`
	// Amount is in cents.
	Amount    int64  `json:"amount,omitempty"`
	Reference string `json:"reference,omitempty"`
}

// A ledger stands for the service's database and its bank: a file for each entry.
// It shares no transaction with the store, so a crash can fall between the two.
type ledger struct{ dir string }

func openLedger(dir string) (ledger, error) { return ledger{dir}, os.MkdirAll(dir, 0o700) }

// add writes an entry whole or not at all.
func (l ledger) add(e entry) error {
	file, err := os.CreateTemp(l.dir, "draft")
	if err != nil {
		return err
	}
	if err := errors.Join(json.NewEncoder(file).Encode(e), file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), filepath.Join(l.dir, e.ID+".json")); err != nil {
		return err
	}
	dir, err := os.Open(l.dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// list returns a partner's entries whose IDs have the prefix.
func (l ledger) list(partner, prefix string) ([]entry, error) {
	files := os.DirFS(l.dir)
	all, err := fs.ReadDir(files, ".")
	if err != nil {
		return nil, err
	}
	entries := []entry{}
	for _, file := range all {
		if wanted, _ := filepath.Match(prefix+"*.json", file.Name()); !wanted {
			continue
		}
		text, err := fs.ReadFile(files, file.Name())
		if err != nil {
			return nil, err
		}
		var e entry
		if err := json.Unmarshal(text, &e); err != nil {
			return nil, err
		}
		if e.Partner == partner {
			entries = append(entries, e)
		}
	}
	return entries, nil
}

// find returns a partner's entry, if there is one.
func (l ledger) find(partner, prefix, id string) (e entry, found bool, err error) {
	entries, err := l.list(partner, prefix)
	for _, e := range entries {
		if e.ID == id {
			return e, true, nil
		}
	}
	return e, false, err
}
