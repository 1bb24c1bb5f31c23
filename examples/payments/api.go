package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"
	"unicode/utf8"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

const (
	customerPrefix = "cus_"
	loanPrefix     = "ln_"
	maxBodyBytes   = 64 << 10
)

// passwords are those of the demonstration's partners.
var passwords = map[string]string{"shop": "demo", "other-shop": "demo"}

type api struct {
	store     *idemkv.Engine
	ledger    ledger
	bankDelay time.Duration
}

func (a *api) routes() (http.Handler, error) {
	opts := idemhttp.Options{Scope: partnerOf, RequireKey: true, MaxBodyBytes: maxBodyBytes, Logger: slog.Default()}
	strictOpts, keyOnlyOpts := opts, opts
	strictOpts.Reference, keyOnlyOpts.KeyOnly = loanReference, true
	strict, strictErr := idemhttp.New(a.store, strictOpts)
	keyOnly, keyOnlyErr := idemhttp.New(a.store, keyOnlyOpts)
	lookup, lookupErr := idemhttp.NewLookup(a.store, opts)
	if err := errors.Join(strictErr, keyOnlyErr, lookupErr); err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/customers", keyOnly(http.HandlerFunc(a.createCustomer)))
	mux.Handle("POST /v1/loans", strict(http.HandlerFunc(a.createLoan)))
	mux.Handle("GET /v1/customers", a.list(customerPrefix))
	mux.Handle("GET /v1/loans", a.list(loanPrefix))
	mux.Handle("GET /v1/requests", lookup)
	mux.HandleFunc("POST /v1/reconcile", a.reconcile)
	return authenticated(mux), nil
}

// authenticated is outside the middleware, because a replay skips what is inside.
func authenticated(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		partner, password, _ := r.BasicAuth()
		if want, known := passwords[partner]; !known || subtle.ConstantTimeCompare([]byte(password), []byte(want)) != 1 {
			w.Header().Set("WWW-Authenticate", `Basic realm="payments"`)
			refuse(w, http.StatusUnauthorized, "unknown partner or wrong password")
			return
		}
		next.ServeHTTP(w, r)
	})
}

func partnerOf(r *http.Request) string {
	partner, _, _ := r.BasicAuth()
	return partner
}

type customerRequest struct{ Name string }

type loanRequest struct {
	Customer, Reference string
	Amount              int64
}

func parse[T customerRequest | loanRequest](body []byte) (req T, err error) {
	body = bytes.TrimPrefix(body, []byte("\ufeff")) // which Windows editors add
	if !utf8.Valid(body) || bytes.IndexByte(body, 0) >= 0 {
		return req, errors.New("the body must be JSON in UTF-8")
	}
	if err := json.Unmarshal(body, &req); err != nil {
		return req, fmt.Errorf("the body is not the JSON object that this route takes: %w", err)
	}
	return req, nil
}

// read parses the body, or else answers the request.
func read[T customerRequest | loanRequest](w http.ResponseWriter, r *http.Request) (T, bool) {
	body, _ := io.ReadAll(r.Body) // the middleware holds it in memory
	req, err := parse[T](body)
	if err != nil {
		refuse(w, http.StatusBadRequest, err.Error())
	}
	return req, err == nil
}

func loanReference(_ *http.Request, body []byte) (string, error) {
	req, _ := parse[loanRequest](body) // the handler reports a bad body
	return req.Reference, nil
}

func (a *api) createCustomer(w http.ResponseWriter, r *http.Request) {
	req, ok := read[customerRequest](w, r)
	switch {
	case !ok:
	case req.Name == "":
		refuse(w, http.StatusBadRequest, "name is required")
	default:
		a.create(w, r, entry{ID: customerPrefix + rand.Text(), Name: req.Name}, 0)
	}
}

func (a *api) createLoan(w http.ResponseWriter, r *http.Request) {
	req, ok := read[loanRequest](w, r)
	if !ok {
		return
	}
	_, known, err := a.ledger.find(partnerOf(r), customerPrefix, req.Customer)
	switch {
	case err != nil:
		didNothing(w, r, err)
	case !known:
		refuse(w, http.StatusBadRequest, "customer must be the id of one of your customers")
	case req.Amount <= 0:
		refuse(w, http.StatusBadRequest, "amount must be a positive number of cents")
	default:
		loan := entry{ID: loanPrefix + rand.Text(), Customer: req.Customer, Amount: req.Amount, Reference: req.Reference}
		a.create(w, r, loan, a.bankDelay)
	}
}

// create stores the entry's ID before the entry, so that after a crash
// investigate knows what to look for.
func (a *api) create(w http.ResponseWriter, r *http.Request, e entry, confirmation time.Duration) {
	e.Partner = partnerOf(r)
	if err := idemhttp.AttemptFrom(r.Context()).Checkpoint(r.Context(), []byte(e.ID)); err != nil {
		didNothing(w, r, err)
		return
	}
	if err := a.ledger.add(e); err != nil {
		failed(w, err) // a 500 leaves the outcome unknown, which it is
		return
	}
	time.Sleep(confirmation)
	jsonResponse(http.StatusCreated, e).Send(w)
}

// investigate can void safely only because the ledger is local: a process that
// was killed has no write under way. A real bank may still act on a late request.
func (a *api) investigate(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
	e, found, err := a.ledger.find(rec.Scope, "", string(rec.Checkpoint))
	if err != nil {
		return idemkv.Update{}, err
	}
	if !found && rec.Restored { // its checkpoint may be missing, so leave it to a person
		return idemkv.Update{}, nil
	}
	if !found {
		return idemkv.Update{Kind: idemkv.Void}, nil
	}
	res, err := jsonResponse(http.StatusCreated, e).Result()
	return idemkv.Update{Kind: idemkv.Complete, Result: res}, err
}

func (a *api) reconcile(w http.ResponseWriter, r *http.Request) {
	own := func(rec idemkv.Record) bool { return rec.Scope == partnerOf(r) }
	// A local ledger needs no quiet period. With a real bank, keep the default or a longer one.
	report, err := idemkv.Reconcile(r.Context(), a.store, own, a.investigate, idemkv.QuietPeriod(0))
	if err != nil {
		failed(w, err)
		return
	}
	jsonResponse(http.StatusOK, map[string]int{"completed": report.Completed, "voided": report.Voided}).Send(w)
}

func (a *api) list(prefix string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		entries, err := a.ledger.list(partnerOf(r), prefix)
		if err != nil {
			failed(w, err)
			return
		}
		jsonResponse(http.StatusOK, entries).Send(w)
	}
}

func jsonResponse[T entry | []entry | map[string]int | map[string]string](status int, value T) idemhttp.Response {
	body, _ := json.Marshal(value) // cannot fail for these types
	return idemhttp.Response{Status: status, Header: http.Header{"Content-Type": {"application/json"}}, Body: append(body, '\n')}
}

func refuse(w http.ResponseWriter, status int, why string) {
	jsonResponse(status, map[string]string{"error": why}).Send(w)
}

func failed(w http.ResponseWriter, err error) {
	slog.Error("request failed", "error", err)
	refuse(w, http.StatusInternalServerError, "internal error")
}

// didNothing frees the key, so that a retry runs.
func didNothing(w http.ResponseWriter, r *http.Request, err error) {
	idemhttp.AttemptFrom(r.Context()).SetOutcome(idemkv.Release)
	failed(w, err)
}
