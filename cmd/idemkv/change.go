package main

import (
	"context"
	"os"
	"slices"

	"github.com/alecthomas/kong"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// This file has the verbs that write to a store: resolve, erase and compact.

type resolveCommand struct {
	Scope admin.Name `arg:"" optional:"" help:"The principal, such as a merchant."`
	Key   admin.Name `arg:"" optional:"" help:"The idempotency key. Put -- before the arguments if it begins with a dash."`
	quoting
	Attempt string `placeholder:"ID" help:"The attempt that you investigated, as get showed it."`
	Outcome string `placeholder:"complete|fail|void" help:"It happened; it was refused for good; or nothing happened, and a retry may run."`
	Reason  string `placeholder:"TEXT" help:"What you found, for get and the audit log. With --file, it is for the rows that have none."`

	Step       string `placeholder:"NAME" help:"The finding is about this step alone, and the result is its value. A retry takes the remaining steps."`
	AllSteps   bool   `help:"Complete or fail a whole record that has steps. Its remaining steps never run."`
	AllowRerun bool   `help:"Void a quarantined record. A retry then runs again, and charges twice if the effect had happened."`

	ResultFile    string   `group:"What retries get" placeholder:"FILE" help:"The result, or - for standard input."`
	Type          string   `group:"What retries get" aliases:"content-type" placeholder:"TYPE" help:"The result's type. The default is application/json."`
	HTTPStatus    int      `group:"What retries get" placeholder:"CODE" help:"Store an HTTP response with this status, as a key that idemhttp guards needs."`
	Header        []string `group:"What retries get" sep:"none" placeholder:"NAME=VALUE" help:"A header of that response, also as 'NAME: VALUE'. Can be repeated."`
	FailureReason string   `group:"What retries get" placeholder:"TEXT" help:"The text of the idemkv.Reason that DoValue returns for a failure."`
	NoResult      bool     `group:"What retries get" help:"Store nothing: retries only learn the outcome."`
	AsGiven       bool     `group:"What retries get" help:"Store a result that was refused because its status is temporary, or it does not seem to fit the record's operation."`
	fileFlags
	target
}

func (resolveCommand) Help() string {
	return `If the record has moved on since you read it, nothing changes and the exit code is 4. Complete and fail cannot be undone. A request that timed out can still take effect, so void is refused, also with 4, until the record has been indeterminate for a quiet period (by default 30 s). Ask the provider after that, not before.

A JSON result must be valid, and loses any byte order mark; other types are stored byte for byte. The limit is 4 MiB. A record whose operation is an HTTP request needs an HTTP status, and others take none. It is 200 to 399 for complete, and 400 to 499 for fail, but not one that asks for a retry, such as 429.

To fail a key that DoValue guards, give --failure-reason the exact text of the service's idemkv.Reason, and add --result-file if the failure has a value. Retries never see --reason.

A quarantined record may have been completed before it was damaged, so voiding one needs --allow-rerun. If its operation was lost, a result without an HTTP status needs --as-given. One that is listed in the scope ` + idemkv.QuarantineScope + ` has lost its name: resolve it under its real scope and key, since under the made-up ones it can only be voided.

    idemkv resolve merchant-42 KEY --attempt 1-hd3k9x2m0a --outcome complete \
        --reason "ticket 4411: the bank shows the charge" --http-status 201 --result-file charge.json
    idemkv resolve merchant-42 KEY --attempt 1-hd3k9x2m0a --outcome void \
        --reason "ticket 4412: the bank never got it"

` + fileHelp
}

func (c *resolveCommand) Run(ctx context.Context, a *app, command *kong.Context) error {
	if err := c.checkForm(command); err != nil {
		return err
	}
	if c.File != "" {
		return c.applyFile(ctx, a)
	}
	record := recordArguments{c.Scope, c.Key, c.quoting}
	if err := record.AfterApply(); err != nil {
		return err
	}
	result, err := c.result()
	if err != nil {
		return err
	}
	resolution := admin.Resolution{
		Identity: record.identity(), Attempt: c.Attempt, Outcome: c.Outcome, Reason: c.Reason, Result: result, NoResult: c.NoResult,
		Step: admin.Name(c.Step), AllSteps: c.AllSteps, AllowRerun: c.AllowRerun,
	}
	return c.use(ctx, a, toChange, func(s admin.Service) error {
		resolved, err := s.Resolve(ctx, resolution)
		if err != nil {
			return record.explain(a, err)
		}
		if resolved.State != idemkv.StateFree && !resolved.State.Settled() {
			return show(a, resolved, "The finding is stored. The record keeps its steps, and stays "+resolved.State.String()+" until a retry resumes it, or you settle it with --all-steps.\n")
		}
		if c.AllowRerun { // the usual text says that nothing happened, which nobody may know
			return show(a, resolved, "The record is now free: a retry runs again, whether or not the effect happened before.\n")
		}
		return show(a, resolved, "The record is now "+describeState(resolved.State, c.HTTPStatus)+".\n")
	})
}

// checkForm keeps the verb's two forms apart. A flag that was ignored, such as --dry-run, could do harm.
func (c *resolveCommand) checkForm(command *kong.Context) error {
	if c.File == "" {
		switch {
		case c.fileFlags != fileFlags{}:
			return usage("--dry-run, --format and --encoding need --file")
		case c.Key == "" || c.Attempt == "" || c.Outcome == "" || c.Reason == "":
			return usage("resolve needs a scope, a key, --attempt, --outcome and --reason; or else --file (see idemkv resolve --help)")
		}
		return nil
	}
	for _, given := range command.Path {
		if given.Positional != nil {
			return usage("--file takes no scope or key, since its rows name the records")
		}
		if flag := given.Flag; flag != nil && slices.Contains(flagsOfOneRecord, flag.Name) {
			return usage("--%s is for one record; with --file, each row has its own", flag.Name)
		}
	}
	return nil
}

var flagsOfOneRecord = []string{
	"quoted", "attempt", "outcome", "step", "all-steps", "allow-rerun",
	"result-file", "type", "http-status", "header", "failure-reason", "no-result", "as-given",
}

func (c *resolveCommand) result() (*admin.Result, error) {
	if c.FailureReason != "" {
		return c.failure()
	}
	if c.ResultFile == "" && c.HTTPStatus == 0 {
		if c.Type != "" || len(c.Header) > 0 {
			return nil, usage("--type and --header need --result-file or --http-status")
		}
		return nil, nil
	}
	headers, err := admin.ParseHeaders(c.Header)
	if err != nil {
		return nil, err
	}
	body, err := c.body()
	return &admin.Result{Type: admin.Name(c.Type), Body: admin.Opaque(body), Status: c.HTTPStatus, Headers: headers, AsGiven: c.AsGiven}, err
}

// failure returns the result that DoValue stores for a failure with a Reason.
func (c *resolveCommand) failure() (*admin.Result, error) {
	if c.Type != "" || len(c.Header) > 0 || c.HTTPStatus != 0 {
		return nil, usage("--failure-reason is for DoValue, and takes no --type, --header or --http-status")
	}
	value, err := c.body()
	if err != nil {
		return nil, err
	}
	result, err := admin.FailureResult(c.FailureReason, value)
	if err == nil {
		result.AsGiven = c.AsGiven
	}
	return result, err
}

// body returns the content of --result-file, or "" if there is none.
func (c *resolveCommand) body() (string, error) {
	if c.ResultFile == "" {
		return "", nil
	}
	data, err := readInput("--result-file", c.ResultFile, idemkv.DefaultMaxResultBytes)
	body := string(data)
	if err == nil && admin.IsJSON(c.Type) { // other types are stored byte for byte
		body, err = decodeText(data)
	}
	if err == nil && body == "" && c.ResultFile != os.DevNull { // as when the command that was to write it failed
		err = usage("--result-file is empty; if the result has no body, name %s", os.DevNull)
	}
	return body, err
}

type eraseCommand struct {
	recordArguments
	Reason string `required:"" placeholder:"TEXT" help:"Why, for the audit log."`
	target
}

func (eraseCommand) Help() string {
	return `The record must be completed or failed. Its checkpoint goes too. Retries are told the outcome, and do not run.

    idemkv erase merchant-42 KEY --reason "erasure request 2291"
    idemkv compact`
}

func (c *eraseCommand) Run(ctx context.Context, a *app) error {
	return c.use(ctx, a, toChange, func(s admin.Service) error {
		rec, err := s.Erase(ctx, admin.Erasure{Identity: c.identity(), Reason: c.Reason})
		if err != nil {
			return c.explain(a, err)
		}
		return show(a, rec, formatRecord(rec)+"\nThe old bytes stay on disk until `idemkv compact` (in PostgreSQL, VACUUM FULL), and in earlier backups.\n")
	})
}

type compactCommand struct{ target }

func (compactCommand) Help() string {
	return `A store compacts itself, so this is only needed to be sure that an erased result is gone. It can copy every live record. The service goes on working.

    idemkv compact --store https://payments.internal/admin/idemkv`
}

func (c *compactCommand) Run(ctx context.Context, a *app) error {
	return c.use(ctx, a, toChange, func(s admin.Service) error {
		bar := a.progress("compacting", unknownTotal)
		err := s.Compact(ctx)
		if bar.Close(); err != nil {
			return err
		}
		return show(a, struct{}{}, "Expired records and erased results have left the store's files, or will when a running backup ends.\n")
	})
}
