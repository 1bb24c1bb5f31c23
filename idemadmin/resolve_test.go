package idemadmin_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestResolveSettlesFencesAndReachesTheObserver(t *testing.T) {
	f := newFixture(t)
	rec, token := f.put("k", idemkv.Abandon)
	r := voiding(rec)
	r.Outcome, r.Reason, r.Result = "complete", "the bank\r\nshows it ", &admin.Result{Type: "binary", Body: "\xff\x00"}

	resolved, err := f.serve().Resolve(t.Context(), r)
	require.NoError(t, err)
	require.Equal(t, idemkv.StateCompleted, resolved.State)
	require.Equal(t, idemkv.Result{Type: "binary", Body: []byte("\xff\x00")}, f.get("k").Result)
	events, _ := f.seen()
	require.Equal(t, "support: the bank shows it", events[len(events)-1].Reason)
	require.ErrorIs(t, f.engine.Fail(t.Context(), token, idemkv.Result{}), idemkv.ErrStale)
}

func TestResolveIsRefusedOnceTheRecordHasMovedOn(t *testing.T) {
	for name, moveOn := range map[string]func(*fixture, idemkv.Record, idemkv.Token) error{
		"its owner completed it": func(f *fixture, _ idemkv.Record, token idemkv.Token) error {
			return f.engine.Complete(f.Context(), token, idemkv.Result{})
		},
		"its owner is back": func(f *fixture, _ idemkv.Record, token idemkv.Token) error {
			_, err := f.engine.Update(f.Context(), token, idemkv.Update{Kind: idemkv.Renew})
			return err
		},
		"another attempt was made": func(f *fixture, rec idemkv.Record, _ idemkv.Token) error {
			_, err := idemkv.Resolve(f.Context(), f.engine, rec, func(context.Context, idemkv.Record) (idemkv.Update, error) {
				return idemkv.Update{Kind: idemkv.Abandon, Checkpoint: []byte("sent again")}, nil
			})
			return err
		},
		"the key was used again": func(f *fixture, _ idemkv.Record, token idemkv.Token) error {
			_, err := f.engine.Update(f.Context(), token, idemkv.Update{Kind: idemkv.Void})
			f.put("k", idemkv.Abandon)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			rec, token := f.put("k", idemkv.Abandon)
			require.NoError(t, moveOn(f, rec, token))
			before := f.get("k")
			_, err := f.serve().Resolve(t.Context(), voiding(rec))
			require.ErrorIs(t, err, idemkv.ErrStale)
			require.Equal(t, before, f.get("k"))
		})
	}
}

func TestVoidWaitsForTheQuietPeriod(t *testing.T) {
	f := newFixture(t)
	handler, err := idemadmin.New(f.engine, idemadmin.Options{Authorize: allowAll, QuietPeriod: time.Hour})
	require.NoError(t, err)
	rec, _ := f.put("k", idemkv.Abandon)
	got := serve(t, handler).post("resolve", `{"scope":"merchant-42","key":"k","attempt":"`+rec.AttemptID()+`","outcome":"void","reason":"r"}`)
	require.Equal(t, http.StatusConflict, got.status)
	require.Regexp(t, `"code":"too-soon".*ends in .*ask the provider again`, got.body)
	require.Equal(t, rec, f.get("k"))
}

// A lookedAt store reports each Get, after it has read the record.
type lookedAt struct {
	idemkv.Operable
	looked chan<- struct{}
}

func (l lookedAt) Get(ctx context.Context, scope, key string) (idemkv.Record, error) {
	defer close(l.looked)
	return l.Operable.Get(ctx, scope, key)
}

func TestResolutionOutlastsAJobThatDecidesNothing(t *testing.T) {
	f, looked := newFixture(t), make(chan struct{})
	s := serve(t, f.handler(lookedAt{f.engine, looked}, allowAll))
	rec, _ := f.put("k", idemkv.Abandon)
	var operator errgroup.Group
	_, err := idemkv.Resolve(t.Context(), f.engine, rec, func(context.Context, idemkv.Record) (idemkv.Update, error) {
		operator.Go(func() error {
			_, err := s.Resolve(t.Context(), voiding(rec))
			return err
		})
		<-looked
		return idemkv.Update{}, nil
	})
	require.NoError(t, err)
	require.NoError(t, operator.Wait())
}

func TestHeaderIsAStringOrAList(t *testing.T) {
	f := newFixture(t)
	rec, _ := f.put("k", idemkv.Abandon)
	got := f.serve().post("resolve", `{"scope":"merchant-42","key":"k","attempt":"`+rec.AttemptID()+`","outcome":"complete","reason":"r",
		"result":{"status":201,"asGiven":true,"headers":{"Location":"/1","Link":["a","b"]}}}`)
	require.Equal(t, http.StatusOK, got.status, got.body)
	response, err := idemhttp.ParseResult(f.get("k").Result)
	require.NoError(t, err)
	require.Equal(t, http.Header{"Location": {"/1"}, "Link": {"a", "b"}}, response.Header)
}

func TestOneOfManyResolutionsWins(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	rec, _ := f.put("k", idemkv.Abandon)
	r := voiding(rec)
	r.Outcome, r.NoResult = "fail", true
	var operators errgroup.Group
	var wins atomic.Int32
	for range 16 {
		operators.Go(func() error {
			_, err := s.Resolve(t.Context(), r)
			if err == nil {
				wins.Add(1)
			}
			return err
		})
	}
	require.ErrorIs(t, operators.Wait(), idemkv.ErrStale)
	require.EqualValues(t, 1, wins.Load())
}

func TestBadResolutionTakesNothingOver(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	rec, token := f.put("k", idemkv.Abandon)
	completing := func(result admin.Result) func(*admin.Resolution) {
		return func(r *admin.Resolution) { r.Outcome, r.Result = "complete", &result }
	}
	for want, spoil := range map[string]func(*admin.Resolution){
		"reason is required":  func(r *admin.Resolution) { r.Reason = " " },
		"control characters":  func(r *admin.Resolution) { r.Reason = "\x1b[2J" },
		"the reason has 4096": func(r *admin.Resolution) { r.Reason = strings.Repeat("x", idemkv.MaxReasonBytes) },
		"whole attempt":       func(r *admin.Resolution) { r.Attempt = "1" },
		"outcome must be":     func(r *admin.Resolution) { r.Outcome = "release" },
		"has no result":       func(r *admin.Resolution) { r.NoResult = true },
		"needs either":        func(r *admin.Resolution) { r.Outcome = "complete" },
		"400 to 499":          func(r *admin.Resolution) { r.Outcome, r.Result = "fail", &admin.Result{Status: 503} },
		"200 to 399":          completing(admin.Result{Status: 402}),
		"not one JSON value":  completing(admin.Result{Body: "{'id': 1}"}),
		"see byte 0":          completing(admin.Result{}),
		"see byte 3":          completing(admin.Result{Body: "{} {}"}),
		"Result.Body has":     completing(admin.Result{Type: "text", Body: admin.Opaque(strings.Repeat("x", idemkv.DefaultMaxResultBytes+1))}),
		"Result.Type has":     completing(admin.Result{Type: admin.Name(strings.Repeat("x", 300))}),
		"cannot have a body":  completing(admin.Result{Status: 204, Body: "{}"}),
		"a media type":        completing(admin.Result{Status: 200, Type: "json", Body: "{}"}),
		"need an HTTP status": completing(admin.Result{Body: "{}", Headers: map[string]admin.HeaderValues{"A": {"b"}}}),
		"does not allow":      completing(admin.Result{Status: 200, Headers: map[string]admin.HeaderValues{"A": {"b\r\nC: d"}}}),
		"follows from":        completing(admin.Result{Status: 200, Headers: map[string]admin.HeaderValues{"content-length": {"9"}}}),
	} {
		r := voiding(rec)
		spoil(&r)
		_, err := s.Resolve(t.Context(), r)
		require.ErrorContains(t, err, want)
		require.Equal(t, rec.AttemptID(), f.get("k").AttemptID(), want)
	}
	require.NoError(t, f.engine.Complete(t.Context(), token, idemkv.Result{}), "the owner is not fenced out")
}

func TestTemporaryStatusIsStoredOnlyAsGiven(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	resolving := func(key, outcome string, result *admin.Result) admin.Resolution {
		claim, err := f.engine.Claim(t.Context(), idemkv.Request{Scope: scope, Key: key, Operation: "POST /charges", Fingerprint: idemkv.KeyOnly})
		require.NoError(t, err)
		rec, err := f.engine.Update(t.Context(), claim.Token, idemkv.Update{Kind: idemkv.Abandon})
		require.NoError(t, err)
		r := voiding(rec)
		r.Outcome, r.Result = outcome, result
		return r
	}
	later := map[string]admin.HeaderValues{"retry-after": {"5"}}
	for outcome, results := range map[string][]admin.Result{
		"complete": {{Status: 307}, {Status: 308}},
		"fail": {
			{Status: 401}, {Status: 403}, {Status: 408}, {Status: 412}, {Status: 425}, {Status: 428}, {Status: 429}, {Status: 499},
			{Status: 400, Headers: later}, {Status: 409, Headers: later},
		},
	} {
		for _, result := range results {
			key := strconv.Itoa(result.Status)
			r := resolving(key, outcome, &result)
			before := f.get(key)
			_, err := s.Resolve(t.Context(), r)
			require.ErrorIs(t, err, idemkv.ErrInvalid, key)
			require.Regexp(t, key+".* temporary.*--as-given", err.Error())
			require.Equal(t, before, f.get(key))

			result.AsGiven = true
			_, err = s.Resolve(t.Context(), r)
			require.NoError(t, err, key)
		}
	}
	for _, status := range []int{400, 402, 404, 409, 422} {
		_, err := s.Resolve(t.Context(), resolving("final "+strconv.Itoa(status), "fail", &admin.Result{Status: status}))
		require.NoError(t, err, status)
	}
}

func TestMiddlewareReplaysAResolvedResponse(t *testing.T) {
	f := newFixture(t)
	guard, err := idemhttp.New(f.engine, idemhttp.Options{Scope: func(*http.Request) string { return scope }})
	require.NoError(t, err)
	runs := 0
	api := guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		runs++
		w.WriteHeader(http.StatusGatewayTimeout)
	}))
	charge := func() *httptest.ResponseRecorder {
		w, req := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/charges", nil)
		req.Header.Set("Idempotency-Key", "k")
		api.ServeHTTP(w, req)
		return w
	}
	require.Equal(t, http.StatusGatewayTimeout, charge().Code)

	r := voiding(f.get("k"))
	r.Outcome, r.Result = "complete", &admin.Result{Body: `{"id":"ch_1"}`}
	_, err = f.serve().Resolve(t.Context(), r)
	require.ErrorContains(t, err, "needs the status")

	r.Outcome, r.Result = "complete", &admin.Result{Status: 201, Body: `{"id":"ch_1"}`, Headers: map[string]admin.HeaderValues{"location": {"/charges/ch_1"}}}
	_, err = f.serve().Resolve(t.Context(), r)
	require.NoError(t, err)

	replay := charge()
	require.Equal(t, 1, runs)
	require.Equal(t, http.StatusCreated, replay.Code)
	require.Equal(t, `{"id":"ch_1"}`, replay.Body.String())
	require.Equal(t, "application/json", replay.Header().Get("Content-Type"))
	require.Equal(t, "/charges/ch_1", replay.Header().Get("Location"))
}

func TestEraseKeepsTheKeyAndRefusesAnOpenRecord(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	f.put("done", idemkv.Complete)
	f.put("open", idemkv.Abandon)

	_, err := s.Erase(t.Context(), admin.Erasure{Identity: identity("done")})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	_, err = s.Erase(t.Context(), admin.Erasure{Identity: identity("open"), Reason: "asked"})
	require.ErrorIs(t, err, idemkv.ErrIndeterminate)
	rec, err := s.Erase(t.Context(), admin.Erasure{Identity: identity("done"), Reason: "asked"})
	require.NoError(t, err)
	require.False(t, rec.HasResult)
	events, _ := f.seen()
	require.Equal(t, "support: asked", events[len(events)-1].Reason)

	_, err = f.engine.Claim(t.Context(), idemkv.Request{Scope: scope, Key: "done", Fingerprint: idemkv.KeyOnly})
	require.ErrorIs(t, err, idemkv.ErrCompleted)
	require.ErrorIs(t, err, idemkv.ErrNoResult)
}
