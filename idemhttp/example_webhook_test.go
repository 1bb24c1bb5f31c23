package idemhttp_test

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"time"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// sign stands for your provider's scheme.
func sign(secret []byte, timestamp string, body []byte) string {
	mac := hmac.New(sha256.New, secret)
	fmt.Fprintf(mac, "%s.%s", timestamp, body)
	return hex.EncodeToString(mac.Sum(nil))
}

// verified goes outside the middleware. Inside it, a forgery would claim the
// event's ID before it was refused, and could read the real event's response.
func verified(secret []byte, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, readErr := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		timestamp := r.Header.Get("Webhook-Timestamp")
		sent, err := strconv.ParseInt(timestamp, 10, 64)
		fresh := err == nil && time.Since(time.Unix(sent, 0)).Abs() < 5*time.Minute
		if readErr != nil || !fresh || !hmac.Equal([]byte(r.Header.Get("Webhook-Signature")), []byte(sign(secret, timestamp, body))) {
			http.Error(w, "bad signature", http.StatusUnauthorized)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, r)
	})
}

// eventID reads the key from the part of the delivery that is signed.
func eventID(_ *http.Request, body []byte) (string, error) {
	var event struct{ ID string }
	if json.Unmarshal(body, &event) != nil {
		return "", errors.New("the event is not a JSON object with a string id")
	}
	return event.ID, nil
}

func Example_webhook() {
	store, remove := temporaryStore()
	defer remove()
	once := must(idemhttp.New(store, idemhttp.Options{
		Scope:      func(*http.Request) string { return "webhook:bank" },
		Key:        eventID,
		RequireKey: true,
		KeyOnly:    true,                // a redelivery may differ, say in a delivery counter
		Retention:  30 * 24 * time.Hour, // longer than the provider redelivers
	}))

	runs := 0
	handle := func(w http.ResponseWriter, r *http.Request) {
		switch runs++; runs {
		case 1: // It failed before it did anything, and says so.
			idemhttp.AttemptFrom(r.Context()).SetOutcome(idemkv.Release)
			http.Error(w, "no database connection", http.StatusInternalServerError)
		case 2:
			fmt.Fprint(w, "credited")
		default: // It failed half way.
			http.Error(w, "commit timed out", http.StatusInternalServerError)
		}
	}
	secret := []byte("shared with the provider")
	server := httptest.NewServer(verified(secret, once(http.HandlerFunc(handle))))
	defer server.Close()

	deliver := func(what string, secret []byte, event string) {
		fmt.Print(what, ": ")
		now := strconv.FormatInt(time.Now().Unix(), 10)
		show(server.Client(), server.URL, event, "Webhook-Timestamp", now, "Webhook-Signature", sign(secret, now, []byte(event)))
	}
	deliver("forgery", []byte("a guess"), `{"id":"evt_1"}`)
	deliver("released", secret, `{"id":"evt_1","delivery":1}`)
	deliver("redelivery runs", secret, `{"id":"evt_1","delivery":2}`)
	deliver("duplicate", secret, `{"id":"evt_1","delivery":3}`)
	deliver("plain 500", secret, `{"id":"evt_2","delivery":1}`)
	deliver("redelivery does not run", secret, `{"id":"evt_2","delivery":2}`)
	// Output:
	// forgery: 401 Unauthorized
	// released: 500 Internal Server Error
	// redelivery runs: 200 OK, replayed=false: credited
	// duplicate: 200 OK, replayed=true: credited
	// plain 500: 500 Internal Server Error
	// redelivery does not run: 409 Conflict
}
