package idemhttp

import (
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"slices"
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

func TestGoldenFingerprints(t *testing.T) {
	for _, c := range readGolden[struct {
		Name, Method, Target, Body, Fingerprint string
		Header                                  http.Header
		Named                                   []string
	}](t, "fingerprints-v1.json") {
		sum := fingerprint(&http.Request{Method: c.Method, RequestURI: c.Target, Header: c.Header}, []byte(c.Body), c.Named)
		assert.Equal(t, c.Fingerprint, hex.EncodeToString(sum[:]), c.Name)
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
