package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/disk"
)

type backupCommand struct {
	File string `arg:"" help:"A file that does not exist yet, or - for standard output."`
	target
}

func (backupCommand) Help() string {
	return `The service goes on working. The backup is one file with a checksum, which cannot be opened as a store, and appears only once it is whole and on disk. It holds every key and result, and is encrypted if the store is. Records that damage has made unreadable are quarantined in it, and counted on standard error.

    idemkv backup payments-2026-03-01.backup
    set -o pipefail; idemkv backup - | zstd > payments.backup.zst`
}

type backedUp struct {
	File  admin.Name `json:"file"`
	Bytes int64      `json:"bytes"`
	// Started is a time before which every acknowledged write is in the backup.
	Started time.Time `json:"started"`
	// Quarantined is how many of its records damage has made unreadable. It is absent if the store did not say.
	Quarantined *int64 `json:"quarantined,omitzero"`
}

func (c *backupCommand) Run(ctx context.Context, a *app) (err error) {
	done := backedUp{File: admin.Name(c.File), Started: time.Now().UTC()}
	var caveat string
	write := func(w io.Writer) error {
		return c.use(ctx, a, toRead, func(s admin.Service) error {
			bar := a.byteProgress("backing up", unknownTotal)
			defer bar.Close()
			if err := s.Backup(ctx, io.MultiWriter(w, bar)); err != nil {
				return err
			}
			done.Quarantined, caveat = countQuarantined(ctx, s)
			return nil
		})
	}
	defer func() {
		if err == nil && caveat != "" {
			note(caveat)
		}
	}()
	if c.File == "-" {
		if isTerminal(os.Stdout) {
			return usage("a backup is binary and holds every result; send it to a file or a pipe")
		}
		return write(os.Stdout)
	}
	if err := checkPath("the backup", c.File); err != nil {
		return err
	}
	if done.Bytes, err = createWhole(c.File, write); err != nil {
		return err
	}
	return show(a, done, fmt.Sprintf("Wrote %s (%s), with every write acknowledged before %s.\n",
		cell(done.File), formatBytes(done.Bytes), formatTime(done.Started)))
}

// countQuarantined tells what damage has cost the backup that was just taken. A failure
// to ask does not fail that backup, whose token may allow nothing else.
func countQuarantined(ctx context.Context, s admin.Service) (count *int64, caveat string) {
	stats, err := s.Stats(ctx)
	if err != nil {
		return nil, fmt.Sprintf("The backup is whole, but its quarantined records could not be counted, which needs read access: %v", err)
	}
	if stats.Quarantined > 0 {
		caveat = "Quarantined records in the backup: " + humanize.Comma(stats.Quarantined) + ". Damage has made them unreadable, and their keys stay refused after a restore.\n" +
			"`idemkv unresolved` lists them; for a directory, use `idemkv verify`."
	}
	return &stats.Quarantined, caveat
}

// createWhole makes a private, durable file that gets its name only if write succeeds.
func createWhole(path string, write func(io.Writer) error) (size int64, err error) {
	if err := checkVacant(path); err != nil {
		return 0, err
	}
	partial, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".partial-")
	if err != nil {
		return 0, usage("cannot create %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(partial.Name())
	if err = write(partial); err == nil {
		err = partial.Sync()
	}
	size, seekErr := partial.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, seekErr, partial.Close()); err != nil {
		return 0, err
	}
	if err := checkVacant(path); err != nil { // another backup may have finished meanwhile
		return 0, err
	}
	return size, disk.Rename(disk.OS, partial.Name(), path)
}

func checkVacant(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return usage("%s exists; a backup goes into a new file", path)
	}
	return nil
}

type restoreCommand struct {
	File                 string `arg:"" help:"A backup, or - for standard input."`
	Dir                  string `arg:"" help:"An empty or missing directory."`
	OldEncryptionKeyFile string `placeholder:"FILE" help:"The key of the backup's time, if the new store is to have another."`
}

func (restoreCommand) Help() string {
	return `Keys first used after the backup are forgotten, and a retry with one would run again. Records that were in flight become indeterminate, and those that the backup could not read are quarantined. With an encryption key, the new store is encrypted even if the backup is not. If a restore fails, the directory cannot be opened until one succeeds.

    idemkv restore payments-2026-03-01.backup /var/lib/payments/idemkv
    zstd -dc payments.backup.zst | idemkv restore - /var/lib/payments/idemkv`
}

func (c *restoreCommand) Run(ctx context.Context, a *app) error {
	if err := checkPath("the new store's directory", c.Dir); err != nil {
		return err
	}
	opts, err := c.options(a)
	if err != nil {
		return err
	}
	restored, err := a.restore(ctx, c.File, c.Dir, opts)
	if err != nil {
		return err
	}
	text := fmt.Sprintf("Restored %s records.\n%s\n", humanize.Comma(restored.Records), describeGap(restored.Forgotten))
	if restored.Indeterminate > 0 {
		text += fmt.Sprintf("Indeterminate, including all that were in flight: %s. `idemkv unresolved` lists them.\n"+
			"They may have got further than their checkpoints say, so ask the provider before you void one.\n", humanize.Comma(restored.Indeterminate))
	}
	if restored.Quarantined > 0 {
		text += quarantineAdvice(restored.Quarantined, false) + "\n`idemkv find --state quarantined` lists them.\n"
	}
	if opts.EncryptionKey != nil {
		text += "The store is encrypted under the key that you gave.\n"
	}
	return show(a, restored, text)
}

func (a *app) restore(ctx context.Context, file, dir string, opts idemkv.Options) (idemkv.Restored, error) {
	backup, err := openInput("the backup", file)
	if err != nil {
		return idemkv.Restored{}, err
	}
	defer backup.Close()
	info, err := backup.Stat()
	if err != nil {
		return idemkv.Restored{}, err
	}
	if info.IsDir() {
		return idemkv.Restored{}, usage("%s is a directory; the backup comes first, and the new store's directory second", file)
	}
	bar := a.byteProgress("restoring", cmp.Or(info.Size(), unknownTotal))
	defer bar.Close()
	return idemkv.Restore(ctx, new(progressbar.NewReader(backup, bar)), dir, opts)
}

func (c *restoreCommand) options(a *app) (opts idemkv.Options, err error) {
	if opts.EncryptionKey, err = a.encryptionKey(); err != nil {
		return opts, err
	}
	old, err := readEncryptionKey("--old-encryption-key-file", c.OldEncryptionKeyFile, "IDEMKV_OLD_ENCRYPTION_KEY")
	if old == nil {
		return opts, err
	}
	if opts.EncryptionKey == nil {
		return opts, usage("an old encryption key needs a new one; to keep the backup's key, give it as --encryption-key-file")
	}
	opts.OldEncryptionKeys = [][]byte{old}
	return opts, nil
}
