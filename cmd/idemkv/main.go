// Idemkv is the operator's command. It looks records up, resolves and erases
// them, and backs a store up, through a running service's admin URL, in a stopped
// store's directory, or in PostgreSQL. See idemkv --help and docs/operations.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"reflect"
	"strconv"
	"syscall"

	"github.com/alecthomas/kong"
	"golang.org/x/term"
)

const description = `Look into an idemkv store, and repair it.

--store or IDEMKV_STORE names the store. Secrets come from files or the environment:

    https://host/prefix      a running service  --token-file or IDEMKV_TOKEN; --client-cert
    DIRECTORY                a stopped service  --encryption-key-file or IDEMKV_ENCRYPTION_KEY
    postgres://user@host/db  PostgreSQL         PGPASSWORD, ~/.pgpass, or the URL in IDEMKV_STORE

Only restore creates a store; a mistyped directory or schema is an error. Only resolve, erase and compact write to one. PostgreSQL has its own tools for compact, backup, restore and verify.

Tables are in UTC, oldest first. --json prints the admin API's form, and streams a listing unsorted. Notes and progress go to standard error. Names match exactly, and case counts. A name with invisible or binary characters is printed in quotes, like "a\x00b"; pass it back with --quoted.

Examples:

    export IDEMKV_STORE=https://payments.internal/admin/idemkv
    idemkv find --reference order-981
    idemkv unresolved --store /var/lib/payments/idemkv
    idemkv stats --store postgres://support@db/payments
    idemkv resolve --help

` + exitCodeHelp

type commandLine struct {
	app

	Get        getCommand        `cmd:"" help:"Show the record of a key."`
	Find       findCommand       `cmd:"" help:"Search by reference, request ID, key, state or time."`
	Unresolved unresolvedCommand `cmd:"" help:"List the records whose outcome is unknown."`
	Resolve    resolveCommand    `cmd:"" help:"Settle a record whose outcome you have found out."`
	Erase      eraseCommand      `cmd:"" help:"Remove a result, while its key goes on deduplicating."`
	Stats      statsCommand      `cmd:"" help:"Show the store's gauges and counters."`
	Compact    compactCommand    `cmd:"" help:"Remove expired records and erased results from the disk now."`
	Backup     backupCommand     `cmd:"" help:"Write a backup of an embedded store."`
	Restore    restoreCommand    `cmd:"" help:"Make a new store from a backup."`
	Verify     verifyCommand     `cmd:"" help:"Read all of a stopped store, and report any damage."`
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
