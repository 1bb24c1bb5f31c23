package idemfiber_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/gofiber/fiber/v3"

	"github.com/idemkv/idemkv/idemfiber"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

func Example() {
	store, err := memstore.New(memstore.Options{}) // in production, idemkv.Open or pgstore.Open
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	merchantOf := func(c fiber.Ctx) string { return fiber.Locals[string](c, "merchant") }
	idempotent, err := idemfiber.New(store, merchantOf, idemhttp.Options{IgnoreFields: []string{"sent_at"}})
	if err != nil {
		log.Fatal(err)
	}

	charges := 0
	authenticate := func(c fiber.Ctx) error {
		c.Locals("merchant", "merchant-42")
		return c.Next()
	}
	app := fiber.New()
	app.Use(authenticate, idempotent)
	app.Post("/v1/charges", func(c fiber.Ctx) error {
		charges++
		return c.Status(http.StatusCreated).SendString(fmt.Sprint("charge ", charges))
	})

	for _, body := range []string{`{"amount":900,"sent_at":"09:00"}`, `{"amount":900,"sent_at":"09:01"}`} {
		req := httptest.NewRequest(http.MethodPost, "/v1/charges", strings.NewReader(body))
		req.Header.Set("Content-Type", "application/json")
		req.Header.Set("Idempotency-Key", "order-981")
		resp, err := app.Test(req, fiber.TestConfig{})
		if err != nil {
			log.Fatal(err)
		}
		answer, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		fmt.Printf("%d %s, replayed: %t\n", resp.StatusCode, answer, idemhttp.Replayed(resp))
	}
	// Output:
	// 201 charge 1, replayed: false
	// 201 charge 1, replayed: true
}
