// Idemkv is the operator's command. It looks records up, resolves and erases
// them, and backs a store up, through a running service's admin URL, in a stopped
// store's directory, or in a database. See idemkv --help and docs/operations.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

const description = `Look into an idemkv store, and repair it.

--store or IDEMKV_STORE names the store. Secrets come from files or the environment:

    https://host/prefix      a running service  --token-file or IDEMKV_TOKEN; --client-cert
    DIRECTORY                a stopped service  --encryption-key-file or IDEMKV_ENCRYPTION_KEY
    postgres://user@host/db  PostgreSQL         PGPASSWORD, ~/.pgpass, or the URL in IDEMKV_STORE
    mongodb://host/db        MongoDB            the URL in IDEMKV_STORE

Only restore and copy --create make a store; a mistyped directory or schema is an error. Only resolve, erase, compact, copy, repair and verify --save write to one. A database has its own tools for compact, backup, restore and verify.

Tables are in UTC, oldest first, with quarantined records last. --json prints the admin API's form, and streams a listing unsorted. Notes and progress go to standard error. Names match exactly, and case counts. A name with invisible or binary characters is printed in quotes, like "a\x00b"; pass it back with --quoted.

Examples:

    export IDEMKV_STORE=https://payments.internal/admin/idemkv
    idemkv find --reference order-981
    idemkv unresolved --store /var/lib/payments/idemkv
    idemkv stats --store postgres://support@db/payments
    idemkv resolve --help

` + exitCodeHelp

// An app holds the flags that every verb takes.
type app struct {
	JSON              bool   `help:"Print JSON, in the form of the admin API."`
	Progress          bool   `negatable:"" default:"${terminal}" help:"Show progress on standard error, as on a terminal."`
	EncryptionKeyFile string `placeholder:"FILE" env:"IDEMKV_ENCRYPTION_KEY_FILE" help:"The key of an encrypted directory or backup: 32 bytes, raw or in hex or base64."`
}

type commandLine struct {
	app

	Get        getCommand        `cmd:"" help:"Show the record of a key."`
	Find       findCommand       `cmd:"" help:"Search by reference, request ID, key, state or time."`
	Unresolved unresolvedCommand `cmd:"" help:"List the records whose outcome is unknown: indeterminate, then quarantined."`
	Resolve    resolveCommand    `cmd:"" help:"Settle a record whose outcome you have found out, or a file of them."`
	Erase      eraseCommand      `cmd:"" help:"Remove a result, while its key goes on deduplicating."`
	Stats      statsCommand      `cmd:"" help:"Show the store's gauges and counters, and its busiest scopes."`
	Compact    compactCommand    `cmd:"" help:"Remove expired records and erased results from the disk now."`
	Backup     backupCommand     `cmd:"" help:"Write a backup of an embedded store."`
	Restore    restoreCommand    `cmd:"" help:"Make a new store from a backup."`
	Copy       copyCommand       `cmd:"" help:"Copy all records to another store, also from a backup."`
	Verify     verifyCommand     `cmd:"" help:"Read all of a stopped store, and report damage and quarantined records."`
	Repair     repairCommand     `cmd:"" help:"Make a damaged store open again, with all that is readable."`
}

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	var line commandLine
	parser := kong.Must(&line,
		kong.Name("idemkv"), kong.Description(description),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 100}),
		kong.KindMapper(reflect.String, kong.MapperFunc(decodeArgument)),
		kong.Vars{"terminal": strconv.FormatBool(isTerminal(os.Stderr))},
	)
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parse(parser, args)
	if err != nil {
		return report(usage("%v (see idemkv --help)", err))
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // the first signal cleans up, and a second one kills
	command.BindTo(ctx, (*context.Context)(nil))
	if err = command.Run(&line.app); err != nil && ctx.Err() != nil {
		err = errInterrupted
	}
	return report(err)
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

const (
	exitOK = iota
	exitFailure
	exitUsage
	exitNotFound
	exitRefused
	exitDamaged
	exitDenied
	exitUnavailable
	exitInterrupted = 130
)

const exitCodeHelp = `Exit codes:

    0    done
    1    any other failure
    2    bad input, not a store, or a verb that this store lacks
    3    no record matches; the message says what that proves
    4    the record has moved on, is still open, or cannot be voided yet; a copy has conflicts
    5    the store, the backup or the record is damaged
    6    not authorised, or the wrong encryption key
    7    the store is in use or unavailable; a change may have been stored all the same
    130  interrupted`

var (
	errUsage       = errors.New("idemkv")
	errInterrupted = errors.New("interrupted")
)

// exitCodes is searched in order, so a cause comes before any error that wraps it.
var exitCodes = []struct {
	code   int
	errors []error
}{
	{exitInterrupted, []error{errInterrupted}},
	{exitDamaged, []error{idemkv.ErrDamaged}},
	{exitNotFound, []error{idemkv.ErrNotFound}},
	{exitRefused, []error{errRowsRefused, idemkv.ErrStale, idemkv.ErrInFlight, idemkv.ErrIndeterminate, idemkv.ErrConflict, idemkv.ErrPartialCopy}},
	{exitDenied, []error{admin.ErrDenied, idemkv.ErrEncryptionKey}},
	{exitUsage, []error{errUsage, idemkv.ErrInvalid, idemkv.ErrTooLarge, idemkv.ErrNotStore, errors.ErrUnsupported}},
	{exitUnavailable, []error{idemkv.ErrUnavailable, idemkv.ErrInUse, idemkv.ErrClosed}},
}

func usage(format string, args ...any) error {
	return fmt.Errorf("%w: %w", errUsage, fmt.Errorf(format, args...))
}

// report prints err, and returns its exit code.
func report(err error) int {
	if err == nil {
		return exitOK
	}
	note("idemkv: " + strings.ReplaceAll(err.Error(), "idemkv: ", ""))
	for _, kind := range exitCodes {
		if slices.ContainsFunc(kind.errors, func(target error) bool { return errors.Is(err, target) }) {
			return kind.code
		}
	}
	return exitFailure
}
