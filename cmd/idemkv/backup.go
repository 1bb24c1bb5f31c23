package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/disk"
)

type backupCommand struct {
	File string `arg:"" help:"A file that does not exist yet, or - for standard output."`
	target
}

func (backupCommand) Help() string {
	return `The service goes on working. The backup is one file with a checksum, which cannot be opened as a store, and appears only once it is whole and on disk. It holds every key and result, and is encrypted if the store is.

    idemkv backup payments-2026-03-01.backup
    set -o pipefail; idemkv backup - | zstd > payments.backup.zst`
}

type backedUp struct {
	File  admin.Name `json:"file"`
	Bytes int64      `json:"bytes"`
	// Started is a time before which every acknowledged write is in the backup.
	Started time.Time `json:"started"`
}

func (c *backupCommand) Run(ctx context.Context, a *app) error {
	done := backedUp{File: admin.Name(c.File), Started: time.Now().UTC()}
	write := func(w io.Writer) error {
		return c.use(ctx, a, toRead, func(s admin.Service) error {
			bar := a.byteProgress("backing up", unknownTotal)
			defer bar.Close()
			return s.Backup(ctx, io.MultiWriter(w, bar, (*byteCount)(&done.Bytes)))
		})
	}
	if c.File == "-" {
		if isTerminal(os.Stdout) {
			return usage("a backup is binary and holds every result; send it to a file or a pipe")
		}
		return write(os.Stdout)
	}
	if err := checkPath("the backup", c.File); err != nil {
		return err
	}
	if err := createWhole(c.File, write); err != nil {
		return err
	}
	return show(a, done, func(w io.Writer, done backedUp) {
		fmt.Fprintf(w, "Wrote %s (%s), with every write acknowledged before %s.\n", cell(done.File), formatBytes(done.Bytes), formatTime(done.Started))
	})
}

type byteCount int64

func (n *byteCount) Write(p []byte) (int, error) {
	*n += byteCount(len(p))
	return len(p), nil
}

// createWhole makes a private, durable file that gets its name only if write succeeds.
func createWhole(path string, write func(io.Writer) error) error {
	if err := checkVacant(path); err != nil {
		return err
	}
	partial, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".partial-")
	if err != nil {
		return usage("cannot create %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(partial.Name())
	if err = write(partial); err == nil {
		err = partial.Sync()
	}
	if err := errors.Join(err, partial.Close()); err != nil {
		return err
	}
	if err := checkVacant(path); err != nil { // another backup may have finished meanwhile
		return err
	}
	return disk.Rename(disk.OS, partial.Name(), path)
}

func checkVacant(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return usage("%s exists; a backup goes into a new file", path)
	}
	return nil
}
