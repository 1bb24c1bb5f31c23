package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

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
		return show(a, rec, writeRecord)
	})
}

// explain adds to "not found" what that proves.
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
	return notFound(*problem.Horizon, r.Scope, r.Key)
}

func notFound(horizon idemkv.Horizon, names ...admin.Name) error {
	explanation := describeHorizon(horizon)
	if slices.ContainsFunc(names, func(n admin.Name) bool { return admin.Printable(n) != string(n) }) {
		explanation += "\nNames match exactly, and one that you gave has quotes, outer spaces or invisible characters (see --quoted)"
	}
	return fmt.Errorf("%w\n%s", idemkv.ErrNotFound, explanation)
}

type findCommand struct {
	Reference admin.Name  `short:"r" help:"A business reference, such as an order number."`
	RequestID admin.Name  `placeholder:"ID" help:"The request ID of any attempt."`
	Key       admin.Name  `help:"A key whose scope is unknown. An embedded store then reads every record, so add --since."`
	Scope     admin.Name  `help:"Only this principal's records."`
	State     admin.State `help:"in-flight, completed, failed or indeterminate."`
	Since     moment      `placeholder:"TIME" help:"First claimed at or after a time, or within an age such as 2h."`
	Until     moment      `placeholder:"TIME" help:"First claimed before a time."`
	Limit     int         `default:"1000" help:"Stop after this many records; 0 is no limit."`
	quoting
	target
}

func (findCommand) Help() string {
	return `A record must match every filter. If none does, the exit code is 3.

    idemkv find --reference order-981
    idemkv find --request-id 7f3a9c --json
    idemkv find --scope merchant-42 --state failed --since 2h`
}

func (c *findCommand) Run(ctx context.Context, a *app) error {
	if err := c.unquote(&c.Reference, &c.RequestID, &c.Key, &c.Scope); err != nil {
		return err
	}
	query := admin.Query{
		Backlog: admin.Backlog{Scope: c.Scope, Limit: c.Limit},
		Key:     c.Key, Reference: c.Reference, RequestID: c.RequestID, State: c.State, Since: c.Since.at, Until: c.Until.at,
	}
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		summary, err := a.list(func(each func(admin.Record) error) (admin.Summary, error) { return s.Find(ctx, query, each) })
		if err == nil && summary.Count == 0 {
			return notFound(summary.Horizon, c.Reference, c.RequestID, c.Key, c.Scope)
		}
		if err == nil && len(summary.Horizon.Gaps) > 0 { // what was found may not be all that happened
			note(describeHorizon(summary.Horizon))
		}
		return err
	})
}

type unresolvedCommand struct {
	Scope admin.Name `help:"Only this principal's records."`
	Limit int        `help:"Stop after this many records."`
	quoting
	target
}

func (unresolvedCommand) Help() string {
	return `Retries of these are refused until they are resolved. An empty list is a success.

    idemkv unresolved --scope merchant-42`
}

func (c *unresolvedCommand) Run(ctx context.Context, a *app) error {
	if err := c.unquote(&c.Scope); err != nil {
		return err
	}
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		summary, err := a.list(func(each func(admin.Record) error) (admin.Summary, error) {
			return s.Unresolved(ctx, admin.Backlog{Scope: c.Scope, Limit: c.Limit}, each)
		})
		if err == nil && summary.Count == 0 && !a.JSON {
			note("Nothing is unresolved.")
		}
		return err
	})
}

// list prints a search: JSON as the records come, or a table that is sorted.
func (a *app) list(search admin.Search) (summary admin.Summary, err error) {
	if a.JSON && isTerminal(os.Stdout) {
		a.Progress = false // it would overwrite the records
	}
	counted := func(each func(admin.Record) error) (admin.Summary, error) {
		bar := a.progress("searching", unknownTotal, progressbar.OptionShowCount())
		defer bar.Close()
		return search(func(rec admin.Record) error {
			_ = bar.Add(1)
			return each(rec)
		})
	}
	if a.JSON {
		summary, err = admin.WriteListing(os.Stdout, counted)
	} else {
		var rows []row
		summary, err = counted(func(rec admin.Record) error {
			rows = append(rows, rowOf(&rec))
			return nil
		})
		if err == nil && len(rows) > 0 {
			err = show(a, rows, writeRows)
		}
	}
	if err == nil && summary.More {
		note(fmt.Sprintf("More than these %d records match, both older and newer ones perhaps. Narrow the search, or pass --limit 0.", summary.Count))
	}
	return summary, err
}

func describeHorizon(h idemkv.Horizon) string {
	lines := []string{
		"The store sees back to " + formatTime(h.Since) + ". An earlier record may have expired.",
		"A later one is missing only if it was released or voided, had a shorter retention, or was lost in a restore or a failover.",
	}
	for _, gap := range h.Gaps {
		lines = append(lines, describeGap(gap))
	}
	return strings.Join(lines, "\n")
}

func describeGap(gap idemkv.Gap) string {
	return fmt.Sprintf("The store was restored: keys first used from %s to %s are forgotten, and a retry with one would run again.",
		formatTime(gap.From), formatTime(gap.To))
}
