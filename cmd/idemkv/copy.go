package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/admin"
)

type copyCommand struct {
	From   string `placeholder:"STORE" env:"IDEMKV_FROM" help:"A directory, a postgres:// or mongodb:// URL, a backup file, - for a backup on standard input, or with --live an admin URL."`
	To     string `required:"" placeholder:"STORE" env:"IDEMKV_TO" help:"A directory, or a postgres:// or mongodb:// URL."`
	Live   bool   `help:"The service still uses the source: copy what is settled, and catch up."`
	Full   bool   `help:"Go through every record again, and not only the changes since the last pass."`
	Create bool   `help:"Make the destination if it does not exist."`

	AcceptPartial bool `help:"Copy nothing, and let a service open the destination without a final pass. The keys that it lacks will run again."`

	FromSchema          string `group:"Store" placeholder:"NAME" env:"IDEMKV_FROM_SCHEMA" help:"The source's PostgreSQL schema or MongoDB collection, if it is not the default."`
	ToSchema            string `group:"Store" placeholder:"NAME" env:"IDEMKV_TO_SCHEMA" help:"The same for the destination."`
	ToEncryptionKeyFile string `group:"Store" placeholder:"FILE" env:"IDEMKV_TO_ENCRYPTION_KEY_FILE" help:"The key of a destination directory, if it is not that of --encryption-key-file."`
	access
}

func (copyCommand) Help() string {
	return `Records keep their times, expiry, results, checkpoints and tokens. Each pass ends by comparing what it has covered in both stores. It can be interrupted and repeated, and goes on where the last one ended. It never overwrites a newer record, and lists keys that were used in both stores as conflicts (exit code 4).

    idemkv copy --from https://payments.internal/admin/idemkv --to postgres://db/payments --live --create
    (stop the service)
    idemkv copy --from /var/lib/payments/idemkv --to postgres://db/payments
    (start it on the new store, if that pass succeeded)

A destination that was empty does not open for a service until then.

A backup is first restored into the directory for temporary files, TMPDIR, which needs room for it.`
}

// A copied is the command's answer, which it also gives beside a conflict.
type copied struct {
	idemkv.CopyReport
	Conflicting []admin.Identity `json:"conflicting,omitzero"`
	// Whole is set once the service can start on the destination.
	Whole bool `json:"whole"`
	// Forgotten is the time since the backup that was copied.
	Forgotten *idemkv.Gap `json:"forgotten,omitzero"`
	// guarded is set while the destination does not open for a service.
	guarded bool
}

func (c *copyCommand) Run(ctx context.Context, a *app) (err error) {
	to := location{
		address: setting{c.To, "--to", "IDEMKV_TO"}, schema: setting{c.ToSchema, "--to-schema", "IDEMKV_TO_SCHEMA"},
		access: c.access, intent: toChange, key: func() ([]byte, error) { return c.destinationKey(a) },
	}
	kind, address, err := to.classify()
	if err != nil {
		return err
	} else if kind == behindURL {
		return usage("a running service takes no copy through its admin URL; stop it and name its directory, or name its database")
	}
	if c.AcceptPartial {
		return c.acceptPartial(ctx, a, &to, kind, address)
	} else if c.From == "" {
		return usage("name the source with --from")
	}
	src, err := c.openSource(ctx, a) // first, so that a mistake in it creates nothing
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, src.close()) }()
	start, err := src.Mark(ctx, false)
	if errors.Is(err, admin.ErrDenied) {
		return fmt.Errorf("--from: %w\nA copy needs a token with backup access, in --token-file or IDEMKV_TOKEN", err)
	} else if err != nil {
		return fmt.Errorf("--from: %w", err)
	}
	if start.Records == 0 {
		note("The source has no records. Is it the store that the service uses?")
	}
	dst, err := to.open(ctx, a, kind, address)
	if errors.Is(err, idemkv.ErrNotStore) && !c.Create {
		return fmt.Errorf("--to: %w\nIf the destination is meant to be new, add --create", err)
	} else if to.create = errors.Is(err, idemkv.ErrNotStore); to.create {
		dst, err = to.open(ctx, a, kind, address)
	}
	if err != nil {
		return fmt.Errorf("--to: %w", err)
	}
	defer func() { err = errors.Join(err, dst.Close()) }()
	if to.create {
		if err := idem.ExpectCopy(context.WithoutCancel(ctx), dst, start.Store); err != nil {
			return fmt.Errorf("--to: %w", err)
		}
	}
	return c.copy(ctx, a, dst, src)
}

func (c *copyCommand) copy(ctx context.Context, a *app, dst store, src source) error {
	progress := copyProgress{app: a}
	report, err := idemkv.Copy(ctx, dst, src, idemkv.CopyOptions{Live: c.Live, Full: c.Full, Progress: progress.show})
	progress.end()
	refusal := idem.CheckWhole(context.WithoutCancel(ctx), dst)
	answer := copied{CopyReport: report, Forgotten: src.forgotten, guarded: errors.Is(refusal, idemkv.ErrPartialCopy)}
	switch {
	case err != nil && !errors.Is(err, idemkv.ErrConflict) && !errors.Is(err, idemkv.ErrQuarantined):
		if answer.guarded {
			note("A service cannot open the destination until a final pass has succeeded.")
		}
		return err
	case refusal != nil && !answer.guarded, !c.Live && err != nil:
		err = errors.Join(err, refusal)
	case !c.Live && answer.guarded: // a script starts the service if this pass exits with 0
		err = fmt.Errorf("the copy from this source is finished, but not one from another: %w", refusal)
	}
	answer.Whole = err == nil && !c.Live
	for _, id := range report.Conflicting {
		answer.Conflicting = append(answer.Conflicting, admin.Identity{Scope: admin.Name(id.Scope), Key: admin.Name(id.Key)})
	}
	return errors.Join(show(a, answer, answer.describe(c.Live)), err)
}

func (c *copyCommand) acceptPartial(ctx context.Context, a *app, to *location, kind storeKind, address string) error {
	if c.From != "" && c.from().isOnCommandLine() || c.Live || c.Full || c.Create {
		return usage("--accept-partial copies nothing, so it takes no --from, --live, --full or --create")
	}
	dst, err := to.open(ctx, a, kind, address)
	if err != nil {
		return fmt.Errorf("--to: %w", err)
	}
	text := "The destination waits for no copy, and was not changed.\n"
	if refusal := idem.CheckWhole(ctx, dst); refusal != nil {
		text = fmt.Sprintf("A service no longer gets this error:\n%v\nThe keys that were not copied will run again if they are retried.\n", refusal)
	}
	if err := errors.Join(idem.AcceptPartialCopy(ctx, dst), dst.Close()); err != nil {
		return err
	}
	return show(a, copied{Whole: true}, text)
}

func (c *copyCommand) from() setting { return setting{c.From, "--from", "IDEMKV_FROM"} }

func (c *copyCommand) destinationKey(a *app) ([]byte, error) {
	key, err := readEncryptionKey("--to-encryption-key-file", c.ToEncryptionKeyFile, "IDEMKV_TO_ENCRYPTION_KEY")
	if key == nil && err == nil {
		return a.encryptionKey()
	}
	return key, err
}

// A source is what a copy reads.
type source struct {
	idemkv.Exporter
	close     func() error
	forgotten *idemkv.Gap
}

func (c *copyCommand) openSource(ctx context.Context, a *app) (source, error) {
	if info, err := os.Stat(c.From); c.From == "-" || err == nil && !info.IsDir() {
		return c.openBackup(ctx, a)
	}
	from := location{
		address: c.from(), schema: setting{c.FromSchema, "--from-schema", "IDEMKV_FROM_SCHEMA"},
		access: c.access, intent: toRead, key: a.encryptionKey,
	}
	kind, address, err := from.classify()
	switch {
	case err != nil:
		return source{}, err
	case kind == behindURL && !c.Live:
		return source{}, usage("a service that answers at its admin URL can still take keys; add --live, or stop it and name its store")
	case kind == behindURL:
		client, err := from.dial(address)
		return source{Exporter: client, close: func() error { return client.Close() }}, err
	}
	opened, err := from.open(ctx, a, kind, address)
	if err != nil {
		return source{}, fmt.Errorf("--from: %w", err)
	}
	if err := idem.CheckWhole(ctx, opened); err != nil { // Copy sees only the Exporter
		return source{}, errors.Join(fmt.Errorf("--from: %w", err), opened.Close())
	}
	return source{Exporter: opened, close: opened.Close}, nil
}

// openBackup restores the backup into a directory that goes when the source is closed.
func (c *copyCommand) openBackup(ctx context.Context, a *app) (src source, err error) {
	if c.Live || c.FromSchema != "" {
		return src, usage("--live and --from-schema are not for a backup")
	}
	key, err := a.encryptionKey()
	if err != nil {
		return src, err
	}
	dir, err := os.MkdirTemp("", "idemkv-copy-")
	if err != nil {
		return src, err
	}
	var engine *idemkv.Engine
	restored, err := a.restore(ctx, c.From, dir, idemkv.Options{EncryptionKey: key})
	if err == nil {
		engine, err = a.openEngine(dir, toRead, false, key)
	}
	if err != nil {
		return src, errors.Join(fmt.Errorf("--from: %w", err), os.RemoveAll(dir))
	}
	return source{
		Exporter:  restoredBackup{engine, restored.Forgotten.From},
		close:     func() error { return errors.Join(engine.Close(), os.RemoveAll(dir)) },
		forgotten: &restored.Forgotten,
	}, nil
}

// A restoredBackup has the same name for each restore of one backup, so that its copy can be resumed.
type restoredBackup struct {
	idemkv.Exporter
	taken time.Time
}

func (b restoredBackup) Mark(ctx context.Context, track bool) (idem.Mark, error) {
	mark, err := b.Exporter.Mark(ctx, track)
	mark.Store = fmt.Sprint("backup ", b.taken.UnixNano())
	return mark, err
}

// A copyProgress shows a bar for each reading of the source.
type copyProgress struct {
	*app
	bar  *progressbar.ProgressBar
	last idemkv.CopyProgress
}

func (p *copyProgress) show(now idemkv.CopyProgress) {
	if p.bar == nil || now.Comparing != p.last.Comparing || now.Done < p.last.Done {
		p.end()
		doing := "copying"
		if now.Comparing {
			doing = "comparing"
		}
		p.bar = p.progress(doing, cmp.Or(now.Total, unknownTotal), progressbar.OptionShowCount(), progressbar.OptionShowIts(), progressbar.OptionSetItsString("records"))
	}
	if p.last = now; now.Total > 0 {
		now.Done = min(now.Done, now.Total-1) // the total is an estimate, and the bar would end at it
	}
	_ = p.bar.Set64(now.Done) // fails only if standard error does
}

func (p *copyProgress) end() {
	if p.bar != nil {
		_ = p.bar.Close()
	}
}

func (c *copied) describe(live bool) string {
	var text strings.Builder
	fmt.Fprintf(&text, "Copied %s records.\nCompared %s: %s the same, %s newer in the destination, %s in conflict.\n", humanize.Comma(c.Copied),
		humanize.Comma(c.Same+c.Newer+c.Conflicts), humanize.Comma(c.Same), humanize.Comma(c.Newer), humanize.Comma(c.Conflicts))
	if len(c.Conflicting) > 0 {
		text.WriteString("\nThese keys were used in both stores, so their effects may have run twice. `idemkv get` shows each side.\n")
		table := newTable(&text)
		fmt.Fprintln(table, "SCOPE\tKEY")
		for _, id := range c.Conflicting {
			fmt.Fprintf(table, "%s\t%s\n", cell(id.Scope), cell(id.Key))
		}
		_ = table.Flush() // a Builder takes everything
		if more := c.Conflicts - int64(len(c.Conflicting)); more > 0 {
			fmt.Fprintf(&text, "and %s more\n", humanize.Comma(more))
		}
	}
	if c.Open > 0 {
		fmt.Fprintf(&text, "In flight or indeterminate in the source: %s. `idemkv unresolved` lists those without an owner.\n", humanize.Comma(c.Open))
	}
	if c.Forgotten != nil {
		text.WriteString(describeGap(*c.Forgotten) + "\n")
	}
	if live {
		if c.Same+c.Newer+c.Conflicts < c.Copied {
			text.WriteString("The next pass compares those that were written in the last moments.\n")
		}
		fmt.Fprintf(&text, "The latest changes took %v. The destination is not whole yet: stop the service, and copy again without --live.\n", c.LastRound.Round(time.Millisecond))
		if !c.guarded {
			text.WriteString("It had records before this copy, so nothing keeps a service from starting on it too early.\n")
		}
	} else if c.Whole {
		text.WriteString("The service can start on the destination. Do not start it on the source again.\n")
	} else if c.guarded {
		text.WriteString("A service cannot start on the destination yet.\n")
	}
	return text.String()
}
