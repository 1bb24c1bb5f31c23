package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/dustin/go-humanize"
)

type verifyCommand struct {
	Dir string `arg:"" help:"A stopped store's directory."`
}

func (verifyCommand) Help() string {
	return `It reads every entry and summary, and changes nothing. On damage the exit code is 5; damage to one of Pebble's own files that costs no entry can go unreported. To check a backup, restore it to a spare directory.

    idemkv verify /var/lib/payments/idemkv`
}

type verified struct {
	Records int64 `json:"records"`
	Bytes   int64 `json:"bytes"`
}

func (c *verifyCommand) Run(ctx context.Context, a *app) error {
	if err := checkPath("the directory to verify", c.Dir); err != nil {
		return err
	}
	engine, err := a.openDirectory(c.Dir, toRead)
	if err != nil {
		return err
	}
	var done verified
	bar := a.byteProgress("verifying", unknownTotal)
	err = engine.Verify(ctx, func(read, total int64) {
		done.Bytes = read
		bar.ChangeMax64(total)
		_ = bar.Set64(read)
	})
	bar.Close()
	stats, statsErr := engine.Stats(ctx)
	if err := errors.Join(err, statsErr, engine.Close()); err != nil {
		return err
	}
	done.Records = stats.Records
	return show(a, done, func(w io.Writer, done verified) {
		fmt.Fprintf(w, "No damage in %s records (%s of entries).\n", humanize.Comma(done.Records), formatBytes(done.Bytes))
	})
}
