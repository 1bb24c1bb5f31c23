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
	admin.VerbGet:        {Read, withAnswer(admin.Local.Get)},
	admin.VerbFind:       {Read, withListing(admin.Local.Find)},
	admin.VerbUnresolved: {Read, withListing(admin.Local.Unresolved)},
	admin.VerbStats:      {Read, withRequest(stats)},
	admin.VerbResolve:    {Change, withAnswer(admin.Local.Resolve)},
	admin.VerbErase:      {Change, withAnswer(admin.Local.Erase)},
	admin.VerbCompact:    {Change, withRequest(compact)},
	admin.VerbBackup:     {Backup, withRequest(backup)},
}

// withRequest decodes the request's body for serve.
func withRequest[Request any](serve func(context.Context, *exchange, Request) error) func(*exchange) error {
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

// withAnswer serves a method that returns one JSON value.
func withAnswer[Request, Answer any](method func(admin.Local, context.Context, Request) (Answer, error)) func(*exchange) error {
	return withRequest(func(ctx context.Context, x *exchange, req Request) error {
		answer, err := method(x.service, ctx, req)
		if err != nil {
			return err
		}
		return admin.Encode(x, answer)
	})
}

// withListing serves a search, and streams its records.
func withListing[Request any](method func(admin.Local, context.Context, Request, func(admin.Record) error) (admin.Summary, error)) func(*exchange) error {
	return withRequest(func(ctx context.Context, x *exchange, req Request) error {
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
