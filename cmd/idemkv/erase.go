package main

import (
	"context"
	"fmt"
	"io"

	"github.com/idemkv/idemkv/internal/admin"
)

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
		return show(a, rec, func(w io.Writer, rec admin.Record) {
			writeRecord(w, rec)
			fmt.Fprintln(w, "\nThe old bytes stay on disk until `idemkv compact` (in PostgreSQL, VACUUM FULL), and in earlier backups.")
		})
	})
}
