package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
)

type restoreCommand struct {
	File                 string `arg:"" help:"A backup, or - for standard input."`
	Dir                  string `arg:"" help:"An empty or missing directory."`
	OldEncryptionKeyFile string `placeholder:"FILE" help:"The key of the backup's time, if the new store is to have another."`
}

func (restoreCommand) Help() string {
	return `Keys first used after the backup are forgotten, and a retry with one would run again. Records that were in flight become indeterminate. With an encryption key, the new store is encrypted even if the backup is not. If a restore fails, the directory cannot be opened until one succeeds.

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
	backup, err := openInput("the backup", c.File)
	if err != nil {
		return err
	}
	defer backup.Close()
	info, err := backup.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		return usage("%s is a directory; the backup comes first, and the new store's directory second", c.File)
	}

	bar := a.byteProgress("restoring", cmp.Or(info.Size(), unknownTotal))
	reader := progressbar.NewReader(backup, bar)
	restored, err := idemkv.Restore(ctx, &reader, c.Dir, opts)
	if bar.Close(); err != nil {
		return err
	}
	return show(a, restored, func(w io.Writer, r idemkv.Restored) {
		fmt.Fprintf(w, "Restored %s records.\n%s\n", humanize.Comma(r.Records), describeGap(r.Forgotten))
		if r.Indeterminate > 0 {
			fmt.Fprintf(w, "Indeterminate, including all that were in flight: %s. `idemkv unresolved` lists them.\n"+
				"They may have got further than their checkpoints say, so ask the provider before you void one.\n", humanize.Comma(r.Indeterminate))
		}
		if opts.EncryptionKey != nil {
			fmt.Fprintln(w, "The store is encrypted under the key that you gave.")
		}
	})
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
