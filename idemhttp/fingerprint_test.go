package idemhttp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

func fingerprintAs(mediaType, body string) idemkv.Fingerprint {
	r := &http.Request{Method: http.MethodPost, RequestURI: "/", Header: http.Header{"Content-Type": {mediaType}}}
	return fingerprint(r, []byte(body), nil)
}

func matchAsJSON(a, b string) bool {
	return fingerprintAs("application/json", a) == fingerprintAs("application/json", b)
}

var long = `"` + strings.Repeat("x", 600) + `"`

var sameJSON = [][2]string{
	{`{"a":1,"b":2}`, " {\t\"b\" : 2 ,\r\n\"a\":1 } "},
	{`{"k":"é/😀"}`, `{"\u006b":"\u00E9\/\ud83d\ude00"}`},
	{`{"имя":1,"год":2}`, `{"год":2,"имя":1}`},
	{`{"a":1,"b":0,"A":2}`, `{"b":0,"a":1,"A":2}`},
	{`[{"z":{"b":` + long + `,"a":[]},"":{}}]`, `[{"":{},"z":{"a":[],"b":` + long + `}}]`},
	{`1`, `1 `},
}

var differentJSON = [][2]string{
	{`{"amount":9007199254740993}`, `{"amount":9007199254740992}`},
	{`{"amount":1}`, `{"amount":1.0}`},
	{`{"amount":1}`, `{"amount":"1"}`},
	{`{"amount":1,"amount":2}`, `{"amount":2,"amount":1}`},
	{`{"amount":1,"Amount":2}`, `{"Amount":2,"amount":1}`},
	{`{"k":1,"\u212a":2}`, `{"\u212a":2,"k":1}`},
	{`{"é":1,"É":2}`, `{"É":2,"é":1}`},
	{`{"k":1}`, `{"K":1}`},
	{`{"k":null}`, `{}`},
	{`[1,2]`, `[2,1]`},
	{`[1,2]`, `[12]`},
	{`[[1],2]`, `[[1,2]]`},
	{`["a","b"]`, `["a\"\"b"]`},
	{`{"a":"b"}`, `["a","b"]`},
	{`{"a":{"b":1},"c":2}`, `{"a":{"b":1,"c":2}}`},
	{`{"k":` + long + `,"amount":1}`, `{"k":` + long + `,"amount":2}`},
	{`"\ud800"`, `"\ud801"`},
	{"\"\xff\"", "\"\xfe\""},
	{`{} 1`, `{} 2`},
	{`{}`, "\ufeff{}"},
	{`{"a":1,}`, `{"a":1}`},
	{``, ` `},
}

func TestJSONEquivalence(t *testing.T) {
	for _, pair := range sameJSON {
		assert.True(t, matchAsJSON(pair[0], pair[1]), pair)
	}
	for _, pair := range differentJSON {
		assert.False(t, matchAsJSON(pair[0], pair[1]), pair)
	}
	assert.NotEqual(t, fingerprintAs("text/plain", "{ }"), fingerprintAs("text/plain", "{}"))
	const shiftJIS = "application/json; charset=shift_jis"
	assert.NotEqual(t, fingerprintAs(shiftJIS, "{ }"), fingerprintAs(shiftJIS, "{}"))
}

func TestAbsoluteTargetMatches(t *testing.T) {
	of := func(target string) idemkv.Fingerprint {
		return fingerprint(httptest.NewRequest(http.MethodPost, target, nil), nil, nil)
	}
	assert.Equal(t, of("/a%2Fb?c"), of("http://example.com/a%2Fb?c"))
	assert.Equal(t, of("/?c=/"), of("http://example.com?c=/"))
	assert.NotEqual(t, of("/a%2Fb"), of("/a/b"))
}

// payment has fields that several names in a body can land on.
type payment struct {
	Amount json.Number
	K, S   any
	É      any
	A      *payment
	B      []payment
}

func decoded[T any](body string) (value T, ok bool) {
	decoder := json.NewDecoder(strings.NewReader(body))
	decoder.UseNumber()
	err := decoder.Decode(&value)
	return value, err == nil && json.Valid([]byte(body))
}

func decodeAlike[T any](a, b string) bool {
	x, xOK := decoded[T](a)
	y, yOK := decoded[T](b)
	return xOK == yOK && (!xOK || reflect.DeepEqual(x, y))
}

func requireMatchOnlyIfAlike(t *testing.T, a, b string) {
	if matchAsJSON(a, b) {
		require.True(t, decodeAlike[any](a, b) && decodeAlike[payment](a, b), "%s\n%s", a, b)
		require.True(t, a == b || json.Valid([]byte(a)))
	}
}

// shuffled returns valid JSON with the members of its objects in a random order.
func shuffled(value []byte, random *rand.Rand) string {
	value = bytes.TrimLeft(value, " \t\r\n")
	if value[0] != '{' && value[0] != '[' {
		return string(value)
	}
	decoder := json.NewDecoder(bytes.NewReader(value))
	_, _ = decoder.Token()
	var items []string
	for decoder.More() {
		var prefix []byte
		if value[0] == '{' {
			name, _ := decoder.Token()
			prefix, _ = json.Marshal(name)
			prefix = append(prefix, ':')
		}
		var item json.RawMessage
		_ = decoder.Decode(&item)
		items = append(items, string(prefix)+shuffled(item, random))
	}
	if value[0] == '[' {
		return "[" + strings.Join(items, ", ") + "]"
	}
	random.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return "{" + strings.Join(items, ", ") + "}"
}

// FuzzFingerprintJSON also compares a body with a shuffle of itself, since two
// random bodies hardly ever match.
func FuzzFingerprintJSON(f *testing.F) {
	for seed, pair := range append(sameJSON, differentJSON...) {
		f.Add(pair[0], pair[1], uint64(seed))
	}
	f.Add(`{"a":{"s":1,"ſ":2},"b":[{"AMOUNT":1,"k":[]}],"A":{"k":3}}`, "", uint64(1))
	f.Fuzz(func(t *testing.T, a, b string, seed uint64) {
		requireMatchOnlyIfAlike(t, a, b)
		if len(a) > 4096 || !json.Valid([]byte(a)) {
			return
		}
		requireMatchOnlyIfAlike(t, a, shuffled([]byte(a), rand.New(rand.NewPCG(seed, 0))))
		var compact bytes.Buffer
		require.NoError(t, json.Compact(&compact, []byte(a)))
		if _, normalised := digestJSON([]byte(a)); normalised {
			require.True(t, matchAsJSON(a, compact.String()))
		}
	})
}

func randomObject(random *rand.Rand, names []string, depth int) string {
	var members []string
	for _, i := range random.Perm(len(names))[:random.IntN(len(names))] {
		value := []string{"1", "2", "null", `"a:,"`, long}[random.IntN(5)]
		if depth > 0 && random.IntN(3) == 0 {
			value = fmt.Sprintf([]string{"%s", "[%s]"}[random.IntN(2)], randomObject(random, names, depth-1))
		}
		members = append(members, `"`+names[i]+`":`+value)
	}
	return "{" + strings.Join(members, ",") + "}"
}

func TestShuffledObjects(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 0))
	for range 1000 {
		distinct := randomObject(random, []string{"", "a", "ab", "B", "k", "é", "ü"}, 2)
		require.True(t, matchAsJSON(distinct, shuffled([]byte(distinct), random)), distinct)
		colliding := randomObject(random, []string{"k", "k", "K", "\u212a", "s", "ſ", "é", "É"}, 1)
		requireMatchOnlyIfAlike(t, colliding, shuffled([]byte(colliding), random))
	}
}

func partsOf(body, boundary string) (parts []string) {
	reader := multipart.NewReader(strings.NewReader(body), boundary)
	for {
		part, err := reader.NextRawPart()
		if err != nil {
			return append(parts, fmt.Sprint(errors.Is(err, io.EOF)))
		}
		content, err := io.ReadAll(part)
		parts = append(parts, fmt.Sprint(part.Header, string(content), err == nil))
	}
}

// FuzzFingerprintMultipart fills one template with two boundaries.
func FuzzFingerprintMultipart(f *testing.F) {
	for _, template := range []string{
		"--@\r\nA: b\r\n\r\none\r\n--@\r\n\r\ntwo\r\n--@--\r\n",
		"--@\r\n\r\none\r\n--x\r\n\r\nsmuggled\r\n--@--",
		"--@\n\none\n--@--\n",
		"--x\r\n\r\npreamble\r\n--@\r\n\r\none\r\n--@--\r\n",
	} {
		f.Add(template, "x", "y-z")
	}
	f.Add("--@--", "x", strings.Repeat("y", 5000))
	f.Fuzz(func(t *testing.T, template, x, y string) {
		a, b := strings.ReplaceAll(template, "@", x), strings.ReplaceAll(template, "@", y)
		sumA, okA := digestMultipart([]byte(a), x, false)
		sumB, okB := digestMultipart([]byte(b), y, false)
		if okA && okB && sumA == sumB {
			require.Equal(t, partsOf(a, x), partsOf(b, y))
		}
	})
}
