package idemadmin

import (
	"context"

	"github.com/idemkv/idemkv/internal/admin"
)

type verb struct {
	access Access
	serve  func(*exchange) error
}

var verbs = map[string]verb{
	admin.VerbGet:        {Read, answering(admin.Local.Get)},
	admin.VerbFind:       {Read, listing(admin.Local.Find)},
	admin.VerbUnresolved: {Read, listing(admin.Local.Unresolved)},
	admin.VerbStats:      {Read, taking(stats)},
	admin.VerbResolve:    {Change, answering(admin.Local.Resolve)},
	admin.VerbErase:      {Change, answering(admin.Local.Erase)},
	admin.VerbCompact:    {Change, taking(compact)},
	admin.VerbBackup:     {Backup, taking(backup)},
}

// taking decodes the request for serve.
func taking[Request any](serve func(context.Context, *exchange, Request) error) func(*exchange) error {
	return func(x *exchange) error {
		body, err := x.readBody()
		if err != nil {
			return err
		}
		var req Request
		if err := admin.DecodeRequest(body, &req); err != nil {
			return err
		}
		return serve(x.request.Context(), x, req)
	}
}

func answering[Request, Answer any](method func(admin.Local, context.Context, Request) (Answer, error)) func(*exchange) error {
	return taking(func(ctx context.Context, x *exchange, req Request) error {
		answer, err := method(x.service, ctx, req)
		if err != nil {
			return err
		}
		return admin.Encode(x, answer)
	})
}

func listing[Request any](method func(admin.Local, context.Context, Request, func(admin.Record) error) (admin.Summary, error)) func(*exchange) error {
	return taking(func(ctx context.Context, x *exchange, req Request) error {
		_, err := admin.WriteListing(x, func(each func(admin.Record) error) (admin.Summary, error) {
			return method(x.service, ctx, req, each)
		})
		return err
	})
}

type nothing struct{}

func stats(ctx context.Context, x *exchange, _ nothing) error {
	stats, err := x.service.Stats(ctx)
	if err != nil {
		return err
	}
	return admin.Encode(x, stats)
}

func compact(ctx context.Context, x *exchange, _ nothing) error {
	if err := x.service.Compact(ctx); err != nil {
		return err
	}
	return admin.Encode(x, nothing{})
}

func backup(ctx context.Context, x *exchange, _ nothing) error {
	x.response.Header().Set("Content-Type", admin.BackupType)
	return x.service.Backup(ctx, x)
}
