package idemhttp

import (
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/idemkv/idemkv"
)

// The golden files stand for what users have on disk. Add to them; never change them.

func readGolden[T any](t testing.TB, name string) (cases []T) {
	text, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &cases))
	require.NotEmpty(t, cases)
	return cases
}

type goldenFingerprint struct {
	Name, Method, Target, Body, Fingerprint string
	Header                                  http.Header
	Named                                   []string
}

func (c goldenFingerprint) in(s spelling) string {
	sum := s.fingerprint(&http.Request{Method: c.Method, RequestURI: c.Target, Header: c.Header}, []byte(c.Body), c.Named)
	return hex.EncodeToString(sum[:])
}

func TestGoldenFingerprints(t *testing.T) {
	respelled := []string{"JSON suffix with parameters", "form"} // whose query or form is out of order
	for _, c := range readGolden[goldenFingerprint](t, "fingerprints-v1.json") {
		assert.Equal(t, c.Fingerprint, c.in(asSent), c.Name)
		assert.Equal(t, slices.Contains(respelled, c.Name), c.Fingerprint != c.in(canonical), c.Name)
	}
	for _, c := range readGolden[goldenFingerprint](t, "fingerprints-v2.json") {
		assert.Equal(t, c.Fingerprint, c.in(canonical), c.Name)
	}
}

func TestGoldenFingerprintsOfVersion1Replay(t *testing.T) {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	defer store.Close()
	for _, c := range readGolden[goldenFingerprint](t, "fingerprints-v1.json") {
		r := httptest.NewRequest(c.Method, c.Target, strings.NewReader(c.Body))
		maps.Copy(r.Header, c.Header)
		r.Header.Set(HeaderKey, c.Name)
		req := idemkv.Request{Scope: "s", Key: c.Name, Operation: operation(r)}
		_, err = hex.Decode(req.Fingerprint[:], []byte(c.Fingerprint))
		require.NoError(t, err)
		claim, err := store.Claim(t.Context(), req)
		require.NoError(t, err)
		_, err = store.Update(t.Context(), claim.Token, idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: []byte("old")}})
		require.NoError(t, err)

		guard, err := New(store, Options{Scope: func(*http.Request) string { return "s" }, FingerprintHeaders: c.Named})
		require.NoError(t, err)
		w := httptest.NewRecorder()
		guard(http.NotFoundHandler()).ServeHTTP(w, r)
		assert.Equal(t, "old", w.Body.String(), c.Name)
	}
}

type goldenEnvelope struct {
	Status   int
	Header   http.Header
	Extends  []string
	Body     string
	Envelope []byte
}

func TestGoldenEnvelopes(t *testing.T) {
	for _, c := range readGolden[goldenEnvelope](t, "envelopes-v1.json") {
		stored := idemkv.Result{Type: "idemhttp/1", Body: c.Envelope}
		resp, err := ParseResult(stored)
		require.NoError(t, err)
		assert.Equal(t, Response{Status: c.Status, Header: c.Header, Body: []byte(c.Body), extends: c.Extends}, resp)
		again, err := resp.Result()
		require.NoError(t, err)
		assert.Equal(t, stored, again)
	}
}

func TestEnvelopeErrors(t *testing.T) {
	_, err := Response{Status: 99}.Result()
	assert.ErrorIs(t, err, idemkv.ErrInvalid)
	for resultType, want := range map[string]error{"": idemkv.ErrInvalid, "idemhttp/2": idemkv.ErrNewerFormat, ResultType: idemkv.ErrDamaged} {
		_, err = ParseResult(idemkv.Result{Type: resultType})
		assert.ErrorIs(t, err, want)
	}
}

func FuzzParseResult(f *testing.F) {
	for _, c := range readGolden[goldenEnvelope](f, "envelopes-v1.json") {
		f.Add(c.Envelope)
	}
	f.Fuzz(func(t *testing.T, envelope []byte) {
		resp, err := ParseResult(idemkv.Result{Type: ResultType, Body: envelope})
		if err != nil {
			require.ErrorIs(t, err, idemkv.ErrDamaged)
			return
		}
		res, err := resp.Result()
		require.NoError(t, err)
		again, err := ParseResult(res)
		require.NoError(t, err)
		require.Equal(t, resp.Status, again.Status)
		require.Equal(t, resp.Body, again.Body)
		for name, values := range again.Header {
			require.Equal(t, resp.Header[name], values)
		}
	})
}

func TestEveryCodeIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../docs/http-protocol.md")
	require.NoError(t, err)
	text, err := os.ReadFile("../docs/openapi.yaml")
	require.NoError(t, err)
	var spec struct {
		Components struct {
			Schemas map[string]struct{ Enum []Code }
		}
	}
	require.NoError(t, yaml.Unmarshal(text, &spec))
	assert.ElementsMatch(t, slices.Collect(maps.Keys(problemKinds)), spec.Components.Schemas["IdempotencyCode"].Enum)
	for code := range problemKinds {
		assert.Contains(t, string(manual), `<a id="`+code+`">`)
	}
}
