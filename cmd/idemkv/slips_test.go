package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestNotFoundSaysWhatTheSearchCanMiss(t *testing.T) {
	everywhere(t, map[string]idemkv.UpdateKind{"8e03-ab": idemkv.Complete}, func(t *testing.T, d deployment) {
		for want, args := range map[string][]string{
			idemhttp.HeaderOriginalRequestID:    {"find", "--request-id", "of-a-replay"},
			"case counts":                       {"get", scope, "8E03-AB"},
			"has the character U+200B":          {"find", "--key", "8e03\u200b-ab"},
			"reference that you gave has the c": {"find", "--reference", "order\u20138e03-ab"},
			"ends with the character U+002C":    {"find", "--reference", "order-8e03-ab,"},
			"begins with the character U+0027":  {"erase", scope, "'8e03-ab'", "--reason", "asked"},
			"Only that scope":                   {"get", "8e03-ab", scope},
			"that are not failed":               {"find", "--key", "8e03-ab", "--state", "failed"},
			"even if they were retried":         {"find", "--key", "8e03-ab", "--since", "1s"},
			"at or after 2026-03-01T00:00:00Z":  {"find", "--until", "2026-03-01"},
		} {
			stderr := d.exits(exitNotFound, args...).stderr
			require.Contains(t, stderr, want)
			require.NotContains(t, strings.ToLower(stderr), "8e03")
		}
		d.ok("find", "--since", "1000-01-01", "--until", "9999-12-31")
	})
}

func TestSlipIsNotAMissingRecord(t *testing.T) {
	today := time.Now().UTC().Format(time.DateOnly)
	everywhere(t, map[string]idemkv.UpdateKind{"k": idemkv.Complete}, func(t *testing.T, d deployment) {
		for line, want := range map[string]string{
			"find --since " + today + " --until " + today: "the next day",
			"find --since 1h --until 1h":                  "later than since",
			"find --since 2140-01-01":                     "in the future",
			"find -reference=order-k":                     "two dashes",
			"find -r=order-k":                             "a space before its value",
			"find -r order-k --reference order-2":         "--reference is given twice",
			"find order-k":                                "a filter after its flag",
		} {
			require.Contains(t, d.exits(exitUsage, strings.Fields(line)...).stderr, want, line)
		}
	})
	require.Contains(t, newShell(t).exits(exitUsage, "find", "-s", ".", "--schema", "other").stderr, "--schema needs")
}

func TestUnresolvedSaysWhatItLeavesOut(t *testing.T) {
	everywhere(t, nil, func(t *testing.T, d deployment) {
		require.Equal(t, "Nothing is unresolved.\n", d.exits(exitOK, "unresolved").stderr)

		d.putAt(0, map[string]idemkv.UpdateKind{"a": idemkv.Renew, "b": idemkv.Renew})
		require.Regexp(t, `^Attempts in flight, which are not listed: 2\. .* by \d{4}-.*\n$`, d.exits(exitOK, "unresolved").stderr)
		require.Equal(t, 2, decode[listing](d.shell, "unresolved").Summary.InFlight)

		d.putAt(0, map[string]idemkv.UpdateKind{"c": idemkv.Abandon})
		require.Regexp(t, `(?s)"merchant-42 ".*other scopes: 1\..*ends with a space`, d.exits(exitOK, "unresolved", "--scope", scope+" ").stderr)
	})
}

func TestResolveStoresNothingThatRetriesWouldMisread(t *testing.T) {
	records := map[string]idemkv.UpdateKind{"http": idemkv.Abandon, "http-by-name": idemkv.Abandon, "value": idemkv.Abandon}
	everywhere(t, records, func(t *testing.T, d deployment) {
		charge, empty, utf16 := d.file("charge.json", `{"id":1}`), d.file("empty", ""), d.file("utf16", "\xff\xfeo\x00k\x00")
		response, value := d.resolving("http", "complete"), d.resolving("value", "complete")
		with := func(args []string, flags ...string) []string { return append(args[:len(args):len(args)], flags...) }
		for want, args := range map[string][]string{
			"--http-status":        with(response, "--result-file", charge),
			"a whole response":     with(response, "--result-file", charge, "--type", idemhttp.ResultType),
			"never replayed":       with(response, "--http-status", "201", "--header", "Set-Cookie=a=b"),
			"invisible character":  with(response, "--http-status", "201", "--header", "Location=/1\u200b"),
			"Content-Encoding":     with(response, "--http-status", "201", "--header", "Content-Encoding=gzip"),
			"is UTF-16":            with(response, "--http-status", "201", "--type", "text/plain", "--result-file", utf16),
			"not an HTTP request":  with(value, "--result-file", charge, "--http-status", "201"),
			"exactly application/": with(value, "--result-file", charge, "--type", "application/json; charset=utf-8"),
			"outer spaces":         with(value, "--result-file", charge, "--type", "receipt "),
			"is empty":             with(value, "--result-file", empty, "--type", "receipt"),
			"--outcome is given":   with(value, "--outcome", "void"),
			"and nothing else":     {"resolve", scope, "value", "--attempt", "1-abc,", "--outcome", "void", "--reason", "r"},
		} {
			require.Contains(t, d.exits(exitUsage, args...).stderr, want)
		}

		d.ok(with(response, "--http-status", "202", "--header", "Link=a", "--header", "link=b", "--header", "Location: /1?a=b")...)
		result, err := d.retry("http")
		require.ErrorIs(t, err, idemkv.ErrCompleted)
		stored, err := idemhttp.ParseResult(result)
		require.NoError(t, err)
		require.Equal(t, http.Header{"Link": {"a", "b"}, "Location": {"/1?a=b"}}, stored.Header)

		shown := d.ok("get", scope, "http")
		require.Regexp(t, `(?s)does not say whether the effect happened.*HTTP status +202 Accepted`, shown)
		require.Contains(t, d.ok("find", "--reference", "order-http"), "POST /charges (202)")
		require.Equal(t, 202, decode[admin.Record](d.shell, "get", scope, "http").HTTPStatus)

		d.ok(d.resolving("http-by-name", "complete", "--result-file", charge, "--as-given")...)
		d.ok(with(value, "--result-file", os.DevNull, "--type", "receipt")...)
	})
}

func TestVoidIsRefusedDuringTheQuietPeriod(t *testing.T) {
	everywhere(t, nil, func(t *testing.T, d deployment) {
		d.putAt(10*time.Minute, map[string]idemkv.UpdateKind{"k": idemkv.Abandon})
		void := d.resolving("k", "void")
		require.Contains(t, d.exits(exitRefused, void...).stderr, "ask the provider again")
		require.Equal(t, void, d.resolving("k", "void"), "the attempt stays valid")
		_, err := d.retry("k")
		require.ErrorIs(t, err, idemkv.ErrIndeterminate)
	})
}

func TestAddressIsNoPathAndItsPasswordIsNotRepeated(t *testing.T) {
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{})
	sh.ok("backup", "2026-03-01T12.00.backup")
	sh.ok("backup", "b")
	before := filesIn(t, sh.dir)
	refused := func(sh shell, args ...string) {
		require.NotContains(t, sh.exits(exitUsage, args...).stderr, "hunter2", args)
	}
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	host := server.Listener.Addr().String()
	for _, address := range []string{
		"postgres://user:hunter2@" + host, `"postgres://user:hunter2@` + host + `"`, "postgres:/user:hunter2@" + host,
		"jdbc:postgresql://" + host + "/db?password=hunter2", "user:hunter2@" + host, "connect_timeout=1 password=hunter2 host=" + sh.dir,
	} {
		for _, args := range [][]string{
			{"restore", "b", address}, {"restore", address, "new"}, {"verify", address}, {"backup", address}, {address}, {"stats", address},
			{"stats", "-s", address}, {"find", "--limit", address},
		} {
			refused(sh, args...)
		}
	}
	for _, address := range []string{"'postgres://user:hunter2@" + host + "'", server.URL + "/hunter2@admin", server.URL + "#hunter2"} {
		refused(sh.with("IDEMKV_STORE="+address), "stats")
	}
	refused(sh, "stats", "--encryption-key-file", "hunter2")
	refused(sh, "stats", "-s", server.URL, "--token-file", "hunter2")
	for _, dir := range []string{"-", "new\r", "new ", "~/new", `"new"`, "backups:/new", "localhost:8080"} {
		refused(sh, "restore", "b", dir)
	}
	require.Equal(t, before, filesIn(t, sh.dir))
}

func TestPasswordsInPostgresAddresses(t *testing.T) {
	for _, address := range []string{"postgres://support@db/payments", "postgres://support@db:5432/payments", "host=::1 user=support@corp"} {
		require.False(t, passwordForm.MatchString(address), address)
	}
	for _, password := range []string{"1/hunter2", "a@hunter2", "a#hunter2", "a?hunter2", "%hunter2", "a hunter2"} {
		config, err := parsePostgres("postgres://support:" + password + "@db/payments")
		if err != nil {
			require.NotContains(t, err.Error(), "hunter2")
		} else {
			require.Equal(t, password, config.ConnConfig.Password)
		}
	}
}

func TestStatsOfADirectory(t *testing.T) {
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 10, idemkv.Options{})
	size := 0
	for _, content := range filesIn(t, sh.dir) {
		size += len(content)
	}
	require.EqualValues(t, size, decode[idemkv.Stats](sh, "stats").DiskBytes)
	require.NotContains(t, sh.ok("stats", "--json"), "staleCompletions", "only the service knows")
}
