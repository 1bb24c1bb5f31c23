package peer

import (
	"context"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/idempotency"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func openFiber(context.Context, string) (*Store, error) {
	service, err := listenHTTP()
	if err != nil {
		return nil, err
	}
	app := fiber.New()
	app.Use(idempotency.New(idempotency.Config{
		Lifetime: idemkv.DefaultRetention, KeyHeader: idemhttp.HeaderKey,
		KeyHeaderValidate: func(string) error { return nil }, // the default wants 36 characters
		KeyScope:          func(c fiber.Ctx) string { return c.Get(headerScope) },
	}))
	app.Post(route, func(c fiber.Ctx) error {
		c.Set(fiber.HeaderContentType, contentType)
		return c.Status(fiber.StatusCreated).Send(service.effect(c.Get(headerCall)))
	})
	handler := app.Handler()
	go func() { _ = app.Server().Serve(service.listener) }() // the client reports a failure
	service.shutdown = app.Shutdown
	return &Store{Contender: service, Version: "v" + fiber.Version, Preload: service.preloadThrough(handler)}, nil
}
