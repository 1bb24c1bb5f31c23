package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// A deployment is a shell that reaches a store, and the service's own way to it.
type deployment struct {
	shell
	service func(work func(idemkv.Store))
}

// serviceShift moves the clock of every deployment's service. The command keeps the real one.
var serviceShift atomic.Int64

func serviceNow() time.Time { return time.Now().Add(time.Duration(serviceShift.Load())) }

// putAt stores records as if at a distance from now.
func (d deployment) putAt(shift time.Duration, records map[string]idemkv.UpdateKind) {
	serviceShift.Store(int64(shift))
	defer serviceShift.Store(0)
	d.service(func(store idemkv.Store) {
		for key, kind := range records {
			require.NoError(d, put(d.Context(), store, key, kind))
		}
	})
}

func (d deployment) resolving(key, outcome string, flags ...string) []string {
	attempt := decode[admin.Record](d.shell, "get", scope, key).Attempt
	return append([]string{"resolve", scope, key, "--attempt", attempt, "--outcome", outcome, "--reason", "ticket 1"}, flags...)
}

func openPostgres(t *testing.T) (store *pgstore.Store, schema string) {
	schema = "store " + rand.Text()
	store, err := pgstore.Open(t.Context(), pgtest.Shared(t).Pool(t, 2), pgstore.Options{Schema: schema, Now: serviceNow})
	require.NoError(t, err)
	t.Cleanup(func() { store.Close() })
	return store, schema
}

func running(sh shell, store idemkv.Store) deployment {
	return deployment{sh, func(work func(idemkv.Store)) { work(store) }}
}

func stopped(t *testing.T, dir string) deployment {
	return deployment{newShell(t, "IDEMKV_STORE="+dir), func(work func(idemkv.Store)) {
		engine := openEngine(t, dir, idemkv.Options{Now: serviceNow})
		work(engine)
		require.NoError(t, engine.Close())
	}}
}

var deployments = map[string]func(*testing.T) deployment{
	"engine by URL": func(t *testing.T) deployment {
		engine := openEngine(t, t.TempDir(), idemkv.Options{Now: serviceNow})
		return running(serve(t, adminHandler(t, engine)), engine)
	},
	"directory": func(t *testing.T) deployment { return stopped(t, t.TempDir()) },
	"PostgreSQL": func(t *testing.T) deployment {
		store, schema := openPostgres(t)
		return running(newShell(t, "IDEMKV_STORE="+pgtest.Shared(t).URL(), "IDEMKV_SCHEMA="+schema), store)
	},
	"PostgreSQL by URL": func(t *testing.T) deployment {
		store, _ := openPostgres(t)
		return running(serve(t, adminHandler(t, store)), store)
	},
}

func everywhere(t *testing.T, records map[string]idemkv.UpdateKind, test func(*testing.T, deployment)) {
	for name, deploy := range deployments {
		t.Run(name, func(t *testing.T) {
			d := deploy(t)
			d.putAt(-2*idemkv.DefaultQuietPeriod, records)
			test(t, d)
		})
	}
}

// retry returns what the service would answer a client.
func (d deployment) retry(key string) (result idemkv.Result, err error) {
	d.service(func(store idemkv.Store) {
		var claim idemkv.Claim
		claim, err = store.Claim(d.Context(), request(key))
		result = claim.Record.Result
	})
	return result, err
}

type listing struct {
	Records []admin.Record
	Summary admin.Summary
}

func TestFindByKey(t *testing.T) {
	everywhere(t, map[string]idemkv.UpdateKind{"k": idemkv.Complete, "another": idemkv.Complete}, func(t *testing.T, d deployment) {
		d.service(func(store idemkv.Store) {
			req := request("k")
			req.Scope = "merchant-7"
			_, err := store.Claim(t.Context(), req)
			require.NoError(t, err)
		})
		scopes := func(filter ...string) (found []admin.Name) {
			for _, rec := range decode[listing](d.shell, append([]string{"find", "--key", "k"}, filter...)...).Records {
				found = append(found, rec.Scope)
			}
			return found
		}
		require.ElementsMatch(t, []admin.Name{scope, "merchant-7"}, scopes())
		require.Equal(t, []admin.Name{scope}, scopes("--scope", scope, "--since", "1h"))
		require.Equal(t, []admin.Name{"merchant-7"}, scopes("--state", "in-flight"))
		require.True(t, decode[listing](d.shell, "find", "--key", "k", "--limit", "1").Summary.More)

		d.exits(exitNotFound, "find", "--key", "k", "--scope", "nobody")
		d.exits(exitNotFound, "find", "--key", "k", "--scope", scope, "--reference", "order-another")
		d.exits(exitNotFound, "find", "--key", strings.Repeat("k", 5000), "--scope", scope)
		d.exits(exitUsage, "find", "--key", "k", "--scope", scope, "--since", "1h", "--until", "2h")
	})
}

func TestLookups(t *testing.T) {
	records := map[string]idemkv.UpdateKind{"paid": idemkv.Complete, "unknown": idemkv.Abandon, "running": idemkv.Renew}
	everywhere(t, records, func(t *testing.T, d deployment) {
		require.Regexp(t, `(?s)state +completed: the effect happened.*reference +order-paid.*request ID +req-paid`, d.ok("get", scope, "paid"))
		for _, filter := range [][]string{{"--reference", "order-paid"}, {"--request-id", "req-paid"}, {"--key", "paid"}, {"--state", "Completed", "--since", "1h"}} {
			require.Regexp(t, `^CREATED .*\n\S+Z +completed +merchant-42 +paid +1-\w+ +order-paid +req-paid +charge\n$`, d.ok(append([]string{"find"}, filter...)...))
		}
		require.Regexp(t, `^CREATED .*\n.* indeterminate +merchant-42 +unknown .*\n$`, d.ok("unresolved"))
		require.Empty(t, d.ok("unresolved", "--scope", "other"))

		require.Len(t, decode[listing](d.shell, "find").Records, 3)
		require.Contains(t, d.exits(exitOK, "find", "--limit", "2").stderr, "More than these 2")
		stats := decode[idemkv.Stats](d.shell, "stats")
		require.Equal(t, []int64{1, 1}, []int64{stats.InFlight, stats.Indeterminate})
		require.Regexp(t, `indeterminate +1\n`, d.ok("stats"))
		require.NotContains(t, d.ok("get", scope, "paid", "--json")+d.ok("get", scope, "unknown")+d.ok("unresolved", "--json"), payload)

		missing := d.exits(exitNotFound, "get", scope, "paid ", "--json")
		require.Regexp(t, `(?s)key that you gave ends with a space.*sees back to \d{4}-`, missing.stderr)
		require.Contains(t, missing.stdout, `"horizon":{"since":"`)
		require.Contains(t, d.exits(exitNotFound, "find", "--until", "7d").stderr, "sees back to")
	})
}

func TestAnyKeyCanBeShownSafelyAndTypedBack(t *testing.T) {
	const hostile = "a\x00\xff\x1b[2J\t\n\u202e"
	everywhere(t, map[string]idemkv.UpdateKind{hostile: idemkv.Complete, "\xfe": idemkv.Complete, "-k,1": idemkv.Complete}, func(t *testing.T, d deployment) {
		const shown = `"a\x00\xff\x1b[2J\t\n\u202e"`
		table := d.ok("find")
		require.Contains(t, table, shown)
		require.Equal(t, 4, strings.Count(table, "\n"))
		require.NotContains(t, table, "\x1b")
		require.Contains(t, d.ok("get", "--quoted", scope, shown), shown)
		d.exits(exitNotFound, "get", scope, shown)
		d.ok("get", "--", scope, "-k,1")
		if runtime.GOOS != "windows" { // whose arguments are UTF-16
			require.Contains(t, d.ok("get", scope, "\xfe", "--json"), `"key":{"base64":"/g=="}`)
		}
	})
}

func TestResolve(t *testing.T) {
	records := map[string]idemkv.UpdateKind{"value": idemkv.Abandon, "http": idemkv.Abandon, "lost": idemkv.Abandon, "running": idemkv.Renew}
	everywhere(t, records, func(t *testing.T, d deployment) {
		resolving := d.resolving
		d.exits(exitRefused, resolving("running", "void")...)
		d.exits(exitUsage, resolving("value", "complete")...)
		d.exits(exitUsage, resolving("value", "complete", "--result-file", d.file("bad.json", "{"))...)

		complete := resolving("value", "complete", "--result-file", d.file("windows.json", "\xff\xfe4\x002\x00"))
		require.Contains(t, d.ok(complete...), "now completed")
		d.exits(exitRefused, complete...)
		result, err := d.retry("value")
		require.ErrorIs(t, err, idemkv.ErrCompleted)
		require.Equal(t, idemkv.Result{Type: idemkv.JSONType, Body: []byte("42")}, result)

		d.stdin = "declined\xff"
		d.ok(resolving("http", "fail", "--http-status", "402", "--type", "text/plain", "--header", "Link=</a>; rel=help", "--result-file", "-")...)
		result, err = d.retry("http")
		require.ErrorIs(t, err, idemkv.ErrFailed)
		response, err := idemhttp.ParseResult(result)
		require.NoError(t, err)
		require.Equal(t, idemhttp.Response{
			Status: 402, Header: http.Header{"Content-Type": {"text/plain"}, "Link": {"</a>; rel=help"}}, Body: []byte(d.stdin),
		}, response)

		d.ok(resolving("lost", "void")...)
		_, err = d.retry("lost")
		require.NoError(t, err)
	})
}

func TestRepeatedResolveSaysThatTheRecordIsSettled(t *testing.T) {
	everywhere(t, map[string]idemkv.UpdateKind{"completed": idemkv.Abandon, "failed": idemkv.Abandon}, func(t *testing.T, d deployment) {
		for _, state := range []string{"completed", "failed"} {
			resolve := d.resolving(state, state, "--no-result")
			d.ok(resolve...)
			require.Equal(t, "idemkv: the record is already "+state+", which is final; nothing was changed\n", d.exits(exitRefused, resolve...).stderr)
		}
	})
}

func TestDoValueReplaysAResolvedFailureReason(t *testing.T) {
	const errNoFunds = idemkv.Reason(`no "funds"`)
	everywhere(t, map[string]idemkv.UpdateKind{"bare": idemkv.Abandon, "value": idemkv.Abandon}, func(t *testing.T, d deployment) {
		require.Contains(t, d.ok("resolve", "--help"), "--failure-reason")
		failing := d.resolving("value", "fail", "--failure-reason", string(errNoFunds))
		for want, args := range map[string][]string{
			"outcome must be fail": d.resolving("value", "complete", "--failure-reason", "x"),
			"one JSON value":       slices.Concat(failing, []string{"--result-file", d.file("bad.json", `1,"more":2`)}),
			"takes no --type":      slices.Concat(failing, []string{"--type", "text/plain"}),
			"or --http-status":     slices.Concat(failing, []string{"--http-status", "402"}),
			"either a result":      slices.Concat(failing, []string{"--no-result"}),
		} {
			require.Contains(t, d.exits(exitUsage, args...).stderr, want)
		}
		d.ok(append(failing, "--result-file", d.file("value.json", "9007199254740993\n"))...)
		d.ok(d.resolving("bare", "fail", "--failure-reason", string(errNoFunds))...)

		d.service(func(store idemkv.Store) {
			for key, want := range map[string]int64{"bare": 0, "value": 9007199254740993} {
				got, _, err := idemkv.DoValue(t.Context(), store, request(key), func(context.Context, *idemkv.Attempt) (int64, error) { return -1, nil })
				require.ErrorIs(t, err, idemkv.ErrFailed)
				require.ErrorIs(t, err, errNoFunds)
				require.Equal(t, want, got)
			}
		})
	})
}

func TestErase(t *testing.T) {
	everywhere(t, map[string]idemkv.UpdateKind{"paid": idemkv.Complete, "unknown": idemkv.Abandon}, func(t *testing.T, d deployment) {
		d.exits(exitRefused, "erase", scope, "unknown", "--reason", "asked")
		d.exits(exitNotFound, "erase", scope, "missing", "--reason", "asked")
		require.Regexp(t, `result +erased`, d.ok("erase", scope, "paid", "--reason", "asked"))
		result, err := d.retry("paid")
		require.ErrorIs(t, err, idemkv.ErrCompleted)
		require.ErrorIs(t, err, idemkv.ErrNoResult)
		require.Empty(t, result.Body)
	})
}

func TestCompactTakesErasedBytesOffTheDisk(t *testing.T) {
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{})
	require.Regexp(t, `audit .*event.reason=".+: asked"`, sh.exits(exitOK, "erase", scope, "0", "--reason", "asked").stderr)
	require.True(t, anyFileHolds(t, sh.dir, payload))
	sh.ok("compact")
	require.False(t, anyFileHolds(t, sh.dir, payload))
	sh.ok("get", scope, "0")
}

func TestFlagsCanStandBeforeTheVerb(t *testing.T) {
	sh := newShell(t)
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{})
	require.Equal(t, sh.ok("get", scope, "0", "--store", "store"), sh.ok("--store", "store", "get", scope, "0"))
}

func TestEveryVerbHasAnExample(t *testing.T) {
	sh := newShell(t)
	require.Contains(t, sh.ok(), "Exit codes")
	for verb := range strings.FieldsSeq("get find unresolved resolve erase stats compact backup restore verify") {
		require.Contains(t, sh.ok(verb, "--help"), fmt.Sprintf("    idemkv %s ", verb))
	}
}
