package idemhttp

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

const formType = "application/x-www-form-urlencoded"

func fingerprintOfQuery(query string) idemkv.Fingerprint {
	return fingerprint(&http.Request{Method: http.MethodPost, RequestURI: "/?" + query}, nil, nil)
}

func fingerprintOfForm(form string) idemkv.Fingerprint { return fingerprintAs(formType, form) }

// fingerprintOfParts sends each of the form's fields as a part, under a new boundary.
func fingerprintOfParts(form string) idemkv.Fingerprint {
	var body bytes.Buffer
	parts := multipart.NewWriter(&body)
	for text := range strings.SplitSeq(form, "&") {
		escaped, value, _ := strings.Cut(text, "=")
		name, _ := url.QueryUnescape(escaped)
		_ = parts.WriteField(name, value)
	}
	_ = parts.Close()
	return fingerprintAs(parts.FormDataContentType(), body.String())
}

var kindsOfForm = map[string]func(string) idemkv.Fingerprint{
	"query": fingerprintOfQuery, "form": fingerprintOfForm, "multipart": fingerprintOfParts,
}

func TestFieldOrderDoesNotCount(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 0))
	fields := strings.Fields(`amount=900 amount_due=1 meta[a]=1 meta[b]=2 items[0][id]=3 items[0][n]=4 items[1][id]=5
		items[10][id]=6 card.cvc=7 card.number=8 payment_method=p payment_method_types[]=q %D0%B8=9 %D0%B3=0 flag`)
	for kind, of := range kindsOfForm {
		want := of(strings.Join(fields, "&"))
		for range 100 {
			random.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
			require.Equal(t, want, of(strings.Join(fields, "&")), "%s %s", kind, fields)
		}
		assert.Equal(t, of("l[]=2&l[]=1&a=0"), of("a=0&l[]=2&l[]=1"), kind)
		const rows = "l[][id]=1&l[][n]=2&l[][id]=3&l[][n]=4"
		assert.Equal(t, of(rows+"&a=0"), of("a=0&"+rows), kind)
	}
}

func TestFieldBetweenRepeatsKeepsItsPlace(t *testing.T) {
	for _, pair := range [][2]string{
		{"payee=A&tip=50&payee=B", "payee=A&payee=B&tip=50"},
		{"payee=A&tip=50&payee=B", "tip=50&payee=A&payee=B"},
		{"payee=A&tip=50&%70ayee=B&z=1", "payee=A&z=1&payee=B&tip=50"},
		{"l[]=2&a=0&l[]=1", "a=0&l[]=2&l[]=1"},
	} {
		for kind, of := range kindsOfForm {
			assert.NotEqual(t, of(pair[0]), of(pair[1]), "%s %s", kind, pair)
		}
	}
}

func TestCharsetOfAnASCIIFormDoesNotCount(t *testing.T) {
	const part = "--x\r\nContent-Disposition: form-data; name=a\r\n\r\n%s\r\n--x--"
	for mediaType, layout := range map[string]string{formType: "a=%s", "multipart/form-data; boundary=x": part} {
		// Without a charset, a Java servlet reads the last three as Latin-1.
		for value, same := range map[string]bool{"1": true, "%7E%": true, "%C3%A9": false, "%c3%a9": false, "é": false} {
			body := fmt.Sprintf(layout, value)
			assert.Equal(t, same, fingerprintAs(mediaType, body) == fingerprintAs(mediaType+"; charset=UTF-8", body), body)
		}
	}
	assert.NotEqual(t, fingerprintOfForm("a=1"), fingerprintAs(formType+"; charset=UTF-16", "a=1"))
}

func TestFieldOrderCountsWhereAServerReadsIt(t *testing.T) {
	for _, names := range [][2]string{
		{"a", "a"}, {"a", "%61"}, {"a", "A"}, {"k", "%E2%84%AA"}, {"%C3%A9", "%C3%89"}, {"i", "%C4%B1"},
		{"a.b", "a_b"}, {"a+b", "a_b"}, {"+a", "a"}, {"a[b", "a_b"}, {"a%00b", "a"}, {"userId", "user_id"},
		{"a", "a[b]"}, {"a", "a.b"}, {"a.b", "a[b]"}, {"a[b]", "a[b][c]"}, {"a.b", "a_b[c]"}, {"a..b", "a__b"},
		{"l[]", "l[]"}, {"l[][id]", "l[][n]"}, {"l[]", "l[0]"}, {"l[+]", "l[0]"}, {"l[1]", "l[01]"}, {"m[l][]", "m[l][3][x]"},
		{"[a]", "a"}, {"a]", "a"}, {"a]b", "a[b]"}, {"a[b]x", "a[b]y"}, {"a[b][c", "a[b][d]"}, {"a[b[c]]", "a[b][d]"},
	} {
		x, y := names[0]+"=1", names[1]+"=2"
		for kind, of := range kindsOfForm {
			assert.NotEqual(t, of(x+"&m=0&"+y), of(y+"&m=0&"+x), "%s %s", kind, names)
		}
	}
	for kind, of := range kindsOfForm {
		assert.NotEqual(t, of("l[1]=1&l[0]=2&l[0][a]=3"), of("l[0]=2&l[0][a]=3&l[1]=1"), kind)
		filler := strings.Repeat("&m=0", maxFields-2)
		assert.Equal(t, of("a=1"+filler+"&z=2"), of("z=2"+filler+"&a=1"), kind)
		assert.NotEqual(t, of("a=1&m=0"+filler+"&z=2"), of("z=2&m=0"+filler+"&a=1"), kind)
	}
}

func TestFormSpellings(t *testing.T) {
	same := [][2]string{
		{"a=x+y", "a=x%20y"}, {"a=%c3%a9", "a=%C3%A9"}, {"%61=%7E", "a=~"}, {"m[a]=1", "m%5Ba%5d=1"},
		{"to=a@b.c&url=http://h/?", "url=http%3A%2F%2Fh%2F%3F&to=a%40b.c"}, {"a=1&&b=2&", "b=2&a=1"}, {"b=%&a=1", "a=1&b=%"},
		{"t=YQ==", "t=YQ%3D%3D"}, {"m[t]=a=b", "m%5Bt%5D=a%3db"}, {"t==", "t=%3D"},
	}
	different := [][2]string{
		{"a=1", "a=1.0"}, {"a=1", "A=1"}, {"a", "a="}, {"a=1", "a=1&a=1"}, {"a=+", "a=%2B"}, {"a=%41", "a=%2541"},
		{"a=1&b=2", "a=1%26b=2"}, {"a=1", "a%3D1"}, {"a=1,2", "a=1%2C2"}, {"a=1|2", "a=1%7C2"}, {"a=x]=y", "a=x%5D=y"},
		{"a=1;b=2", "a=1%3Bb=2"}, {"a=1;b=2&b=3", "b=3&a=1;b=2"}, {"a=#&b=1", "b=1&a=#"}, {"a=1&b=2\n", "b=2\n&a=1"},
		{"a=x]=y", "a=x]%3Dy"}, {"a=x%5d=y", "a=x%5d%3Dy"}, {"a=x%5D=y", "a=x%5D%3Dy"}, {"a=%=", "a=%%3D"},
		{"a=%e9", "a=%E9"}, {"a=%41%", "a=A%"}, {"a=%41%C3", "a=A%C3"}, {"%zz=1", "%yy=1"},
		{`{"note":"a+b"}`, `{"note":"a%20b"}`}, {`<a>&lt;&gt;&</a>`, `<a>&gt;&lt;&</a>`},
	}
	for _, of := range []func(string) idemkv.Fingerprint{fingerprintOfQuery, fingerprintOfForm} {
		for _, pair := range same {
			assert.Equal(t, of(pair[0]), of(pair[1]), pair)
		}
		for _, pair := range different {
			assert.NotEqual(t, of(pair[0]), of(pair[1]), pair)
		}
	}
	assert.NotEqual(t, fingerprintAs("text/plain", "a&b"), fingerprintAs("text/plain", "b&a"))
}

func TestPartsMoveOnlyIfTheirNamesAreClear(t *testing.T) {
	const disposition = "Content-Disposition: form-data; "
	for header, moves := range map[string]bool{
		disposition + `name="f"; filename="é 1%.pdf"` + "\r\ncontent-type: a/b":                       true,
		"Content-Type: a/b; charset=utf-8\r\n" + disposition + "name=f; filename=f; filename*=u''%41": true,
		disposition + `name="f"; name="a"`:                                                            false,
		disposition + `name="f"; name*=utf-8''a`:                                                      false,
		disposition + `name="f"; filename="; name=a"`:                                                 false,
		disposition + `name="\a"`:                                                                     false,
		disposition + `name="%61"`:                                                                    false,
		disposition + "name=f\r\n" + disposition + "name=a":                                           false,
		disposition + "name=f\r\n ; name=a":                                                           false,
		"Content-Id: a":                                                                               false,
	} {
		of := func(first, second string) idemkv.Fingerprint {
			return fingerprintAs("multipart/form-data; boundary=x", fmt.Sprintf("--x\r\n%s\r\n\r\n\r\n--x\r\n%s\r\n\r\n\r\n--x--", first, second))
		}
		other := disposition + "name=z"
		assert.Equal(t, moves, of(header, other) == of(other, header), header)
	}
}

// FuzzCanonicalForm checks that a form's canonical spelling means what the form does,
// and is its own canonical spelling.
func FuzzCanonicalForm(f *testing.F) {
	for _, form := range []string{"b=1&a=%7e+&b=0", "l[][z]=1&&l[][a]&=", "a=%&%C3%A9=%ff@&A.b=,"} {
		f.Add(form)
	}
	f.Fuzz(func(t *testing.T, form string) {
		var once, twice strings.Builder
		if !writeCanonicalForm(&once, []byte(form)) {
			require.Zero(t, once.Len())
			return
		}
		want, _ := url.ParseQuery(form)
		got, _ := url.ParseQuery(once.String())
		require.Equal(t, want, got)
		require.True(t, writeCanonicalForm(&twice, []byte(once.String())))
		require.Equal(t, once.String(), twice.String())
	})
}

func TestHugeFormsAreNotCopied(t *testing.T) {
	for _, item := range []string{"@", "%41", "&", "&a"} {
		allocations := func(size int) float64 {
			body := slices.Concat([]byte("b=1&a="), bytes.Repeat([]byte(item), size))
			return testing.AllocsPerRun(10, func() { digestForm(body) }) // enough runs to round away the runtime's own
		}
		assert.LessOrEqual(t, allocations(1<<18), allocations(2*maxFields), item)
	}
}
