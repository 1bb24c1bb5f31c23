package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/dustin/go-humanize"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

type verifyCommand struct {
	Dir  string `arg:"" help:"A stopped store's directory."`
	Save bool   `help:"Store the quarantine, so that the other verbs and the service list those records at once. This deletes the damaged files."`
}

func (verifyCommand) Help() string {
	return `It reads every entry and summary, and changes nothing without --save. It lists the quarantined records, whose keys are refused because damage has made them unreadable. If there are any, or there is other damage, the exit code is 5. Damage to one of Pebble's own files that costs no entry can go unreported. To check a backup, restore it to a spare directory.

    idemkv verify /var/lib/payments/idemkv`
}

type verified struct {
	Records     int64          `json:"records"`
	Bytes       int64          `json:"bytes"`
	Damaged     bool           `json:"damaged,omitzero"`
	Quarantined []admin.Record `json:"quarantined,omitzero"`
}

func (c *verifyCommand) Run(ctx context.Context, a *app) error {
	if err := checkPath("the directory to verify", c.Dir); err != nil {
		return err
	}
	intent := toRead
	if c.Save { // an engine that can write stores what it has quarantined when it closes
		intent = toChange
	}
	engine, err := a.openDirectory(c.Dir, intent)
	if err != nil {
		return err
	}
	return errors.Join(c.verify(ctx, a, engine), engine.Close())
}

func (c *verifyCommand) verify(ctx context.Context, a *app, engine *idemkv.Engine) error {
	var done verified
	bar := a.byteProgress("verifying", unknownTotal)
	damage := engine.Verify(ctx, func(read, total int64) {
		done.Bytes = read
		bar.ChangeMax64(total)
		_ = bar.Set64(read)
	})
	if bar.Close(); damage != nil && !errors.Is(damage, idemkv.ErrDamaged) {
		return damage
	}
	stats, statsErr := engine.Stats(ctx)
	_, findErr := admin.Local{Store: engine}.Find(ctx, admin.Query{State: admin.State(idemkv.StateQuarantined)}, func(rec admin.Record) error {
		done.Quarantined = append(done.Quarantined, rec)
		return nil
	})
	if err := errors.Join(statsErr, findErr); err != nil {
		return errors.Join(damage, err)
	}
	if count := len(done.Quarantined); count > 0 {
		advice := quarantineAdvice(int64(count))
		if !c.Save {
			advice += "\nNothing was changed, so other verbs may not list these yet. For that, keep a copy of the directory and run `idemkv verify --save`."
		}
		damage = errors.Join(damage, errors.New(advice))
	}
	done.Records, done.Damaged = stats.Records, damage != nil
	return errors.Join(damage, done.print(a))
}

func (v *verified) print(a *app) error {
	switch {
	case a.JSON:
		return admin.Encode(os.Stdout, v)
	case !v.Damaged:
		_, err := fmt.Printf("No damage in %s records (%s of entries).\n", humanize.Comma(v.Records), formatBytes(v.Bytes))
		return err
	}
	rows := make([]row, len(v.Quarantined))
	for i := range rows {
		rows[i] = rowOf(&v.Quarantined[i])
	}
	return printRows(rows)
}
