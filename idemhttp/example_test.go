package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func temporaryStore() (store *idemkv.Engine, remove func()) {
	dir := must(os.MkdirTemp("", "idemhttp"))
	store = must(idemkv.Open(dir, idemkv.Options{}))
	return store, func() { _ = errors.Join(store.Close(), os.RemoveAll(dir)) }
}

// merchantOf stands for what your authentication has put in the request's context.
func merchantOf(*http.Request) string { return "merchant-42" }

// show posts a body with pairs of header names and values, and prints the answer.
func show(client *http.Client, url, body string, header ...string) {
	req := must(http.NewRequest(http.MethodPost, url, strings.NewReader(body)))
	req.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode >= 400 {
		fmt.Println(resp.Status)
		return
	}
	fmt.Printf("%s, replayed=%t: %s\n", resp.Status, idemhttp.Replayed(resp), must(io.ReadAll(resp.Body)))
}

func createLoan() http.HandlerFunc {
	loans := 0
	return func(w http.ResponseWriter, _ *http.Request) {
		loans++
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "loan ", loans)
	}
}

func ExampleNew() {
	store, remove := temporaryStore()
	defer remove()
	idempotent := must(idemhttp.New(store, idemhttp.Options{Scope: merchantOf}))
	server := httptest.NewServer(idempotent(createLoan()))
	defer server.Close()

	show(server.Client(), server.URL, `{"amount":500,"currency":"EUR"}`, "Idempotency-Key", "k1")
	show(server.Client(), server.URL, `{"currency":"EUR","amount":500}`, "Idempotency-Key", "k1")
	show(server.Client(), server.URL, `{"amount":900,"currency":"EUR"}`, "Idempotency-Key", "k1")
	// Output:
	// 201 Created, replayed=false: loan 1
	// 201 Created, replayed=true: loan 1
	// 422 Unprocessable Entity
}

func ExampleNew_keyOnly() {
	store, remove := temporaryStore()
	defer remove()
	idempotent := must(idemhttp.New(store, idemhttp.Options{Scope: merchantOf, KeyOnly: true}))
	server := httptest.NewServer(idempotent(createLoan()))
	defer server.Close()

	show(server.Client(), server.URL, `{"amount":500}`, "Idempotency-Key", "k1")
	show(server.Client(), server.URL, `{"amount":900}`, "Idempotency-Key", "k1")
	// Output:
	// 201 Created, replayed=false: loan 1
	// 201 Created, replayed=true: loan 1
}

// The first response is lost after the loan was made, and the retry fetches it.
func ExampleTransport() {
	store, remove := temporaryStore()
	defer remove()
	api := must(idemhttp.New(store, idemhttp.Options{Scope: merchantOf}))(createLoan())
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if api.ServeHTTP(w, r); w.Header().Get(idemhttp.HeaderReplayed) == "" {
			panic(http.ErrAbortHandler)
		}
	}))
	defer server.Close()

	client := &http.Client{Transport: &idemhttp.Transport{MaxRetries: 4}}
	show(client, server.URL, `{"amount":500}`)
	// Output: 201 Created, replayed=true: loan 1
}

// A job outside HTTP finds that a timed-out payout went through, and stores the
// response that the client should have had.
func ExampleResponse_Result() {
	store, remove := temporaryStore()
	defer remove()
	idempotent := must(idemhttp.New(store, idemhttp.Options{Scope: merchantOf}))
	server := httptest.NewServer(idempotent(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		attempt := idemhttp.AttemptFrom(r.Context())
		if err := attempt.Checkpoint(r.Context(), []byte("payout-7")); err != nil {
			attempt.SetOutcome(idemkv.Release) // the bank has not been called
			http.Error(w, "try again", http.StatusServiceUnavailable)
			return
		}
		http.Error(w, "the bank timed out", http.StatusGatewayTimeout)
	})))
	defer server.Close()
	show(server.Client(), server.URL, `{}`, "Idempotency-Key", "k1")
	show(server.Client(), server.URL, `{}`, "Idempotency-Key", "k1")

	must(idemkv.Reconcile(context.Background(), store, nil, func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
		// Here you ask the bank about rec.Checkpoint.
		res, err := idemhttp.Response{Status: http.StatusCreated, Body: rec.Checkpoint}.Result()
		return idemkv.Update{Kind: idemkv.Complete, Result: res}, err
	}, idemkv.QuietPeriod(0))) // only so that this example need not wait 30 seconds
	show(server.Client(), server.URL, `{}`, "Idempotency-Key", "k1")
	// Output:
	// 504 Gateway Timeout
	// 409 Conflict
	// 201 Created, replayed=true: payout-7
}
