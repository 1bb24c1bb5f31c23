package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/cmd/idemkv/internal/bulk"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/admin"
)

// This file has the verbs that only read: get, find and unresolved.

type getCommand struct {
	recordArguments
	target
}

func (getCommand) Help() string {
	return `The result is never shown. Without the scope, use find --key.

    idemkv get merchant-42 8e03978e-40d5-43e8-bc93-6894a57f9324`
}

func (c *getCommand) Run(ctx context.Context, a *app) error {
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		rec, err := s.Get(ctx, c.identity())
		if err != nil {
			return c.explain(a, err)
		}
		return show(a, rec, formatRecord(rec)+adviceFor(&rec))
	})
}

type findCommand struct {
	Reference admin.Name  `short:"r" help:"A business reference, such as an order number."`
	RequestID admin.Name  `placeholder:"ID" help:"The request ID of any attempt that ran. A replay names the first one in its Idempotency-Original-Request-Id header."`
	Key       admin.Name  `help:"A key whose scope is unknown."`
	Scope     admin.Name  `help:"Only this principal's records."`
	State     admin.State `help:"in-flight, completed, failed, indeterminate or quarantined."`
	Since     moment      `placeholder:"TIME" help:"First claimed at or after a time, or within an age such as 2h."`
	Until     moment      `placeholder:"TIME" help:"First claimed before a time. A date means the start of that day."`
	Limit     int         `default:"1000" help:"Stop after this many records; 0 is no limit."`
	quoting
	target
}

func (findCommand) Help() string {
	return `A record must match every filter. If none does, the exit code is 3. A time is 2026-03-01T12:00:00+01:00, 2026-03-01, or an age such as 90m or 7d. Without a zone it is UTC.

    idemkv find --reference order-981
    idemkv find --request-id 7f3a9c --json
    idemkv find --scope merchant-42 --state failed --since 2h`
}

func (c *findCommand) Run(ctx context.Context, a *app) error {
	if err := c.unquote(&c.Reference, &c.RequestID, &c.Key, &c.Scope); err != nil {
		return err
	}
	query := admin.Query{
		Backlog: admin.Backlog{Scope: c.Scope, Since: c.Since.at, Until: c.Until.at, Limit: c.Limit},
		Key:     c.Key, Reference: c.Reference, RequestID: c.RequestID, State: c.State,
	}
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		summary, err := a.list(func(each func(admin.Record) error) (admin.Summary, error) { return s.Find(ctx, query, each) })
		if err == nil && summary.Count == 0 {
			if query.Since.After(startedAt) { // as when a local time is read as UTC
				return usage("--since is %s, which is in the future; check its date and zone", formatTime(query.Since))
			}
			return notFound(query, summary.Horizon)
		}
		if err == nil && (len(summary.Horizon.Gaps) > 0 || summary.Horizon.Quarantined > 0) { // what was found may not be all that happened
			note(describeHorizon(summary.Horizon))
		}
		return err
	})
}

type unresolvedCommand struct {
	Scope     admin.Name  `help:"Only this principal's records."`
	Operation admin.Name  `help:"Only this operation's records, such as 'POST /v1/charges'."`
	Since     moment      `placeholder:"TIME" help:"First claimed at or after a time, or within an age such as 2h."`
	Until     moment      `placeholder:"TIME" help:"First claimed before a time. A date means the start of that day."`
	Limit     int         `help:"Stop after this many records."`
	Format    bulk.Format `placeholder:"csv|jsonl" help:"Print a file to fill in for resolve --file."`
	quoting
	target
}

func (unresolvedCommand) Help() string {
	return `Retries of these are refused until they are resolved. Quarantined records, which damage has made unreadable, come after the indeterminate ones. A store knows only of damage that it has read; verify reads everything. An empty list is a success. Attempts in flight are counted on standard error, because after a crash they join the list only when their leases run out.

    idemkv unresolved --scope merchant-42
    idemkv unresolved --operation 'POST /v1/charges' --since 6h --format csv > outage.csv`
}

func (c *unresolvedCommand) Run(ctx context.Context, a *app) error {
	if err := cmp.Or(c.unquote(&c.Scope, &c.Operation), a.checkFormat(c.Format)); err != nil {
		return err
	}
	query := admin.Backlog{Scope: c.Scope, Operation: c.Operation, Since: c.Since.at, Until: c.Until.at, Limit: c.Limit}
	list := a.list
	if c.Format != "" {
		list = func(search admin.Search) (admin.Summary, error) { return a.exportBacklog(c.Format, search) }
	}
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		nameless := false
		summary, err := list(func(each func(admin.Record) error) (admin.Summary, error) {
			return s.Unresolved(ctx, query, func(rec admin.Record) error {
				nameless = nameless || isNameless(rec)
				return each(rec)
			})
		})
		if err != nil {
			return err
		}
		if lines := backlogNotes(c.Scope, summary, nameless); len(lines) > 0 {
			note(strings.Join(lines, "\n"))
		} else if summary.Count == 0 && !a.JSON {
			note("Nothing is unresolved.")
		}
		return nil
	})
}

// Support staff read an empty answer as "not charged", so these notes say
// what it does and does not prove.

// explain adds those notes to a "not found" for this record. Other errors pass unchanged.
func (r *recordArguments) explain(a *app, err error) error {
	problem, ok := errors.AsType[*admin.Problem](err)
	if !ok || problem.Horizon == nil {
		return err
	}
	if a.JSON {
		if err := admin.Encode(os.Stdout, problem); err != nil {
			return err
		}
	}
	return notFound(admin.Query{Backlog: admin.Backlog{Scope: r.Scope}, Key: r.Key}, *problem.Horizon)
}

// notFound lists each way in which q can miss a request that did take effect.
func notFound(q admin.Query, horizon idemkv.Horizon) error {
	lines := spellingHints(q)
	add := func(applies bool, line string) {
		if applies {
			lines = append(lines, line)
		}
	}
	add(q.RequestID != "", "A retry that was replayed or refused has no record of its own, so the customer may have paid. Search for the first request's ID: "+
		"it is in a replay's "+idemhttp.HeaderOriginalRequestID+" header, and in the observer's event as original_request_id.")
	add(q.Reference != "", "A record has a reference only if the service gave it one.")
	add(q.Scope != "" && q.Key != "", "Only that scope was searched; `idemkv find --key KEY` searches all.")
	add(q.State != 0, "Records that are not "+idemkv.State(q.State).String()+" were left out.")
	add(!q.Since.IsZero(), "Records first claimed before "+formatTime(q.Since)+" were left out, even if they were retried later.")
	add(!q.Until.IsZero(), "Records first claimed at or after "+formatTime(q.Until)+" were left out.")
	return fmt.Errorf("%w\n%s", idemkv.ErrNotFound, strings.Join(append(lines, describeHorizon(horizon)), "\n"))
}

// backlogNotes returns what a list of unresolved records leaves out, if anything.
func backlogNotes(scope admin.Name, s admin.Summary, nameless bool) (lines []string) {
	if s.FilteredOut > 0 {
		lines = append(lines, fmt.Sprintf("Unresolved, but left out by --operation, --since or --until: %d.", s.FilteredOut))
	} else if s.Count == 0 && scope != "" {
		lines = append(lines, fmt.Sprintf("No record of the scope %s is unresolved. Unresolved in other scopes: %d.", cell(scope), s.OtherScopes))
		lines = append(lines, spellingHints(admin.Query{Backlog: admin.Backlog{Scope: scope}})...)
	}
	if s.InFlight > 0 {
		lines = append(lines, fmt.Sprintf("Attempts in flight, which are not listed: %d. Any whose process has died will be indeterminate by %s; look again then.",
			s.InFlight, formatTime(s.LeasesUntil)))
	}
	if s.Horizon.Quarantined > 0 {
		lines = append(lines, quarantineAdvice(s.Horizon.Quarantined, nameless))
	}
	return lines
}

// spellingHints points at what may have gone wrong in copying q's names. It does
// not correct them, because any bytes can be a name, and it repeats none of them.
func spellingHints(q admin.Query) (lines []string) {
	named := false
	for _, given := range []struct {
		what string
		name admin.Name
	}{{"scope", q.Scope}, {"key", q.Key}, {"reference", q.Reference}, {"request ID", q.RequestID}} {
		named = named || given.name != ""
		if odd := oddity(string(given.name)); odd != "" {
			lines = append(lines, fmt.Sprintf("The %s that you gave %s.", given.what, odd))
		}
	}
	if named {
		lines = append(lines, "Names match whole and exactly, and case counts.")
	}
	return lines
}

// oddity describes the first character of name that looks like an accident, or returns "".
func oddity(name string) string {
	const surroundings = " '\"`<>[](){},.;:#" // what a selection picks up from the text around a name
	first, _ := utf8.DecodeRuneInString(name)
	last, _ := utf8.DecodeLastRuneInString(name)
	switch {
	case first == '"':
		return "begins with a double quote (to pass back a name that a table shows in quotes, add --quoted)"
	case strings.ContainsRune(surroundings, first):
		return "begins with " + describeRune(first)
	case strings.ContainsRune(surroundings, last):
		return "ends with " + describeRune(last)
	}
	for _, r := range name {
		if r > unicode.MaxASCII || unicode.IsControl(r) {
			return "has " + describeRune(r) + ", which is not printable ASCII"
		}
	}
	return ""
}

func describeRune(r rune) string {
	if r == ' ' {
		return "a space"
	}
	return fmt.Sprintf("the character %#U", r)
}

func describeHorizon(h idemkv.Horizon) string {
	lines := []string{
		"The store sees back to " + formatTime(h.Since) + ". An earlier record may have expired.",
		"A later one is gone if it was released or voided, had a shorter retention, or was lost in a restore, a repair or a failover.",
		"The store knows nothing of requests without a key, or of those that another store guarded.",
	}
	for _, gap := range h.Gaps {
		lines = append(lines, describeGap(gap))
	}
	if h.Quarantined > 0 {
		lines = append(lines, quarantineCaveat(h.Quarantined))
	}
	return strings.Join(lines, "\n")
}

func describeGap(gap idemkv.Gap) string {
	return fmt.Sprintf("The store was restored or repaired: keys first used from %s to %s are forgotten, and a retry with one would run again.",
		formatTime(gap.From), formatTime(gap.To))
}
