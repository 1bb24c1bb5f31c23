package idemecho_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/labstack/echo/v5"

	"github.com/idemkv/idemkv/idemecho"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

func Example() {
	store, err := memstore.New(memstore.Options{}) // in production, idemkv.Open or pgstore.Open
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	merchantOf := func(c *echo.Context) string {
		merchant, _ := c.Get("merchant").(string)
		return merchant
	}
	idempotent, err := idemecho.New(store, merchantOf, idemhttp.Options{IgnoreFields: []string{"sent_at"}})
	if err != nil {
		log.Fatal(err)
	}

	charges := 0
	authenticate := func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			c.Set("merchant", "merchant-42")
			return next(c)
		}
	}
	router := echo.New()
	router.Use(authenticate, idempotent)
	router.POST("/v1/charges", func(c *echo.Context) error {
		charges++
		return c.String(http.StatusCreated, fmt.Sprint("charge ", charges))
	})

	for _, body := range []string{`{"amount":900,"sent_at":"09:00"}`, `{"amount":900,"sent_at":"09:01"}`} {
		req := httptest.NewRequest(http.MethodPost, "/v1/charges", strings.NewReader(body))
		req.Header.Set("Content-Type", "application/json")
		req.Header.Set("Idempotency-Key", "order-981")
		w := httptest.NewRecorder()
		router.ServeHTTP(w, req)
		fmt.Printf("%d %s, replayed: %t\n", w.Code, w.Body, w.Header().Get(idemhttp.HeaderReplayed) == "true")
	}
	// Output:
	// 201 charge 1, replayed: false
	// 201 charge 1, replayed: true
}
