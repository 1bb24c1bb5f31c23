package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

type verifyCommand struct {
	Dir  string `arg:"" help:"A stopped store's directory."`
	Save bool   `help:"Store the quarantine without a repair. This deletes the damaged files, and with them what idemkv repair could have corrected."`
}

func (verifyCommand) Help() string {
	return `It reads every entry and summary, and changes nothing without --save. It lists the quarantined records, whose keys are refused because damage has made them unreadable. If there are any, or there is other damage, the exit code is 5. For damage in the files, run idemkv repair next: it corrects flipped bits. Damage to one of Pebble's own files that costs no entry can go unreported. To check a backup, restore it to a spare directory.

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
	if damage != nil {
		damage = c.advise(inFiles(damage), done.Quarantined)
	}
	done.Records, done.Damaged = stats.Records, damage != nil
	return errors.Join(damage, done.print(a))
}

// inFiles returns the part of Verify's error that is about files, or nil. It leaves out the
// count of quarantined records, and ErrUnavailable, since the store has opened.
func inFiles(err error) (damage error) {
	if !errors.Is(err, idemkv.ErrUnavailable) && !errors.Is(err, idemkv.ErrQuarantined) {
		return err
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			damage = errors.Join(damage, inFiles(part))
		}
	} else if !errors.Is(err, idemkv.ErrQuarantined) {
		return inFiles(errors.Unwrap(err))
	}
	return damage
}

// advise returns an ErrDamaged that says what to do next.
func (c *verifyCommand) advise(inFiles error, quarantined []admin.Record) error {
	damage := inFiles
	switch {
	case inFiles == nil:
		damage = fmt.Errorf("the files are sound, but some records are %w", idemkv.ErrQuarantined)
	case !c.Save:
		damage = fmt.Errorf("%w\nNothing was changed. Copy the directory, and run `idemkv repair` before you resolve anything or start the service. "+
			"It corrects flipped bits, so it may bring records back", inFiles)
	}
	if len(quarantined) == 0 {
		return damage
	}
	return errors.Join(damage, errors.New(quarantineAdvice(int64(len(quarantined)), slices.ContainsFunc(quarantined, isNameless))))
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
