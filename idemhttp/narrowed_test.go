package idemhttp_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// amountOnly is a FingerprintBody that reads the request, and compares one member.
func amountOnly(r *http.Request, _ []byte) ([]byte, error) {
	var loan struct{ Amount json.RawMessage }
	err := json.NewDecoder(r.Body).Decode(&loan)
	return loan.Amount, err
}

var narrowings = map[string]idemhttp.Options{
	"IgnoreFields":    {IgnoreFields: []string{"sent_at"}},
	"FingerprintBody": {FingerprintBody: amountOnly},
}

func TestARetryMayChangeWhatIsLeftOut(t *testing.T) {
	for name, opts := range narrowings {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, 1)
			g.serve(opts, func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
			const body = `{"amount":9007199254740993,"sent_at":1}`
			first := g.do(call{key: "k", body: body})
			assert.Equal(t, body, first.body, "the handler gets all of it")
			g.wantReplay(first, g.do(call{key: "k", body: `{"sent_at":2, "amount":9007199254740993}`}))
			g.wantConflict(g.do(call{key: "k", body: `{"amount":9007199254740992,"sent_at":1}`}))
			g.wantConflict(g.do(call{key: "k", body: body, target: "/loans?to=2"}))
			g.wantConflict(g.do(call{key: "k", body: "9007199254740993"}))

			first = g.do(call{key: "malformed", body: `{"amount":1`})
			g.wantReplay(first, g.do(call{key: "malformed", body: `{"amount":1`}))
			g.wantConflict(g.do(call{key: "malformed", body: `{"amount":2`}))
			g.wantRuns(2)
		})
	}
}

func TestRecordsFromBeforeTheOptionStillMatch(t *testing.T) {
	for name, opts := range narrowings {
		for _, padding := range []int{0, 10 << 10} { // a long body's former fingerprint waits for a conflict
			t.Run(fmt.Sprint(name, padding), func(t *testing.T) {
				g := newRig(t, 1)
				recent := call{key: "recent", target: "/loans?b=1&a=2", body: `{"amount":1,"sent_at":1}` + strings.Repeat(" ", padding)}
				old := recent
				old.key = "version-1"
				g.serve(idemhttp.Options{}, g.numbered)
				first := g.do(recent)
				g.settleWith(g.claimAsVersion1(old), idemkv.Complete, idemhttp.Response{Body: []byte("old")})

				g.serve(opts, g.numbered)
				g.wantReplay(first, g.do(recent))
				assert.Equal(t, "old", g.do(old).body)
				recent.body = `{"amount":2,"sent_at":1}`
				g.wantConflict(g.do(recent))
				g.wantRuns(1)
			})
		}
	}
}

// These are stored, so they must never change.
func TestNarrowedFingerprintsArePinned(t *testing.T) {
	for name, want := range map[string]string{
		"IgnoreFields":    "cd8a14603d8680890978d068d985f77f799f723ac7bb7f61b843b88f634ccf26",
		"FingerprintBody": "2776c16a8f748027d16c987e716146b8c34a2ddc8237c3b79b1067bbe9b96898",
	} {
		g := newRig(t, 1)
		g.serve(narrowings[name], g.numbered)
		g.do(call{key: "k", body: `{"amount":1,"sent_at":1}`})
		sum := g.record("k").Fingerprint
		assert.Equal(t, want, fmt.Sprintf("%x", sum[:]), name)
	}
}

func TestNarrowingOptionsAreChecked(t *testing.T) {
	g := newRig(t, 1)
	for _, opts := range []idemhttp.Options{
		{KeyOnly: true, IgnoreFields: []string{"a"}}, {KeyOnly: true, FingerprintBody: amountOnly}, {IgnoreFields: []string{""}},
	} {
		opts.Scope = func(*http.Request) string { return merchant }
		_, err := idemhttp.New(g, opts)
		assert.ErrorIs(t, err, idemkv.ErrInvalid)
	}
}
