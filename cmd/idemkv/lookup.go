package main

import (
	"context"
	"strings"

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

type findCommand struct {
	Reference admin.Name  `short:"r" help:"A business reference, such as an order number."`
	RequestID admin.Name  `placeholder:"ID" help:"The request ID of any attempt that ran. A replay names the first one in its Idempotency-Original-Request-Id header."`
	Key       admin.Name  `help:"A key whose scope is unknown. An embedded store then reads every record, so add --since."`
	Scope     admin.Name  `help:"Only this principal's records."`
	State     admin.State `help:"in-flight, completed, failed or indeterminate."`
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
		Backlog: admin.Backlog{Scope: c.Scope, Limit: c.Limit},
		Key:     c.Key, Reference: c.Reference, RequestID: c.RequestID, State: c.State, Since: c.Since.at, Until: c.Until.at,
	}
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		summary, err := a.list(func(each func(admin.Record) error) (admin.Summary, error) { return s.Find(ctx, query, each) })
		if err == nil && summary.Count == 0 {
			if query.Since.After(startedAt) { // as when a local time is read as UTC
				return usage("--since is %s, which is in the future; check its date and zone", formatTime(query.Since))
			}
			return notFound(query, summary.Horizon)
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
	return `Retries of these are refused until they are resolved. An empty list is a success. Attempts in flight are counted on standard error, because after a crash they join the list only when their leases run out.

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
		if err != nil {
			return err
		}
		if lines := qualifyBacklog(c.Scope, summary); len(lines) > 0 {
			note(strings.Join(lines, "\n"))
		} else if summary.Count == 0 && !a.JSON {
			note("Nothing is unresolved.")
		}
		return nil
	})
}
