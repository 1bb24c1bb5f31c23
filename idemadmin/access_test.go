package idemadmin_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
)

func TestNeedsAnAuthoriser(t *testing.T) {
	_, err := idemadmin.New(newFixture(t).engine, idemadmin.Options{})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	require.ErrorContains(t, err, "Authorize")
}

func TestEachVerbNeedsItsOwnAccess(t *testing.T) {
	kinds := []idemadmin.Access{idemadmin.Read, idemadmin.Change, idemadmin.Backup}
	var credentials []idemadmin.Credential
	for _, kind := range kinds {
		credentials = append(credentials, idemadmin.Credential{Actor: string(kind), Token: "a-long-token-to-" + string(kind) + "\n", Access: []idemadmin.Access{kind}})
	}
	authorize, err := idemadmin.BearerTokens(credentials...)
	require.NoError(t, err)
	f := newFixture(t)
	s := serve(t, f.handler(f.engine, authorize))

	for verb, need := range map[string]idemadmin.Access{
		"get": idemadmin.Read, "find": idemadmin.Read, "unresolved": idemadmin.Read, "stats": idemadmin.Read,
		"resolve": idemadmin.Change, "resolve-many": idemadmin.Change, "erase": idemadmin.Change, "compact": idemadmin.Change, "backup": idemadmin.Backup,
	} {
		for _, kind := range append(kinds, "nothing") {
			got := s.post(verb, "", "Authorization", "bearer a-long-token-to-"+string(kind))
			require.Equal(t, kind != need, got.status == http.StatusForbidden, "%s with %s", verb, kind)
			require.NotContains(t, got.body, "has no", "the authoriser's words are for the log")
		}
		require.Equal(t, http.StatusForbidden, s.post(verb, "").status)
	}
	_, log := f.seen()
	require.Contains(t, log, "read has no backup access")
	require.NotContains(t, log, "a-long-token")
}

func TestAuthoriserThatNamesNobodyRefuses(t *testing.T) {
	f := newFixture(t)
	fromProxy := func(r *http.Request, _ idemadmin.Access) (string, error) { return r.Header.Get("X-User"), nil }
	s := serve(t, f.handler(f.engine, fromProxy))
	require.Equal(t, http.StatusForbidden, s.post("stats", "").status)
	require.Equal(t, http.StatusOK, s.post("stats", "", "X-User", "support").status)
}

func TestBadCredentials(t *testing.T) {
	read, token := []idemadmin.Access{idemadmin.Read}, "0123456789abcdef"
	for want, credentials := range map[string][]idemadmin.Credential{
		"0 characters": {{Actor: "a", Access: read}},
		"no Actor":     {{Token: token, Access: read}},
		"no Access":    {{Actor: "a", Token: token}},
		`"write"`:      {{Actor: "a", Token: token, Access: []idemadmin.Access{"write"}}},
		"earlier":      {{Actor: "a", Token: token, Access: read}, {Actor: "b", Token: token, Access: read}},
	} {
		_, err := idemadmin.BearerTokens(credentials...)
		require.ErrorIs(t, err, idemkv.ErrInvalid)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), token)
	}
}

func TestAnotherSiteCannotChangeARecord(t *testing.T) {
	f := newFixture(t)
	s := f.serve()
	f.put("k", idemkv.Complete)
	body := fmt.Sprintf(`{"scope":%q,"key":"k","reason":"r"}`, scope)

	require.Equal(t, http.StatusForbidden, s.post("erase", body, "Sec-Fetch-Site", "cross-site").status)
	require.Equal(t, http.StatusForbidden, s.post("erase", body, "Sec-Fetch-Site", "same-site").status)
	require.Equal(t, http.StatusForbidden, s.post("erase", body, "Origin", "https://other.example").status)
	require.Equal(t, http.StatusMethodNotAllowed, s.send(http.MethodGet, "erase", body).status)
	require.Equal(t, http.StatusMethodNotAllowed, s.send(http.MethodGet, "backup", "").status)
	require.False(t, f.get("k").NoResult)

	require.Equal(t, http.StatusOK, s.post("erase", body, "Sec-Fetch-Site", "same-origin").status)
	require.True(t, f.get("k").NoResult)
}
