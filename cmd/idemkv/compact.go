package main

import (
	"context"
	"fmt"
	"io"

	"github.com/idemkv/idemkv/internal/admin"
)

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
		return show(a, struct{}{}, func(w io.Writer, _ struct{}) {
			fmt.Fprintln(w, "Expired records and erased results have left the store's files, or will when a running backup ends.")
		})
	})
}
