package idemgin_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/gin-gonic/gin"

	"github.com/idemkv/idemkv/idemgin"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/memstore"
)

func Example() {
	store, err := memstore.New(memstore.Options{}) // in production, idemkv.Open or pgstore.Open
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	merchantOf := func(c *gin.Context) string { return c.GetString("merchant") }
	idempotent, err := idemgin.New(store, merchantOf, idemhttp.Options{IgnoreFields: []string{"sent_at"}})
	if err != nil {
		log.Fatal(err)
	}

	charges := 0
	authenticate := func(c *gin.Context) { c.Set("merchant", "merchant-42") }
	gin.SetMode(gin.ReleaseMode)
	router := gin.New()
	router.Use(authenticate, idempotent)
	router.POST("/v1/charges", func(c *gin.Context) {
		charges++
		c.String(http.StatusCreated, "charge %d", charges)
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
