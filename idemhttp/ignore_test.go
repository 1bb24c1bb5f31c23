package idemhttp

import (
	"bytes"
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var testIgnored = ignoredFields{"sent_at", "meta.try", "meta[try]"}

func TestIgnoredFieldsAreCutFromBodies(t *testing.T) {
	const (
		jsonType, formType, partsType = "application/json", "application/x-www-form-urlencoded", "multipart/form-data; boundary=B"
		unchanged                     = "unchanged"
	)
	part := func(name, value string) string {
		return "--B\r\nContent-Disposition: form-data; name=\"" + name + "\"\r\n\r\n" + value + "\r\n"
	}
	for _, c := range []struct{ media, body, want string }{
		{jsonType, `{"sent_at":1, "n":9007199254740993, "x":1.10}`, `{"n":9007199254740993,"x":1.10}`},
		{jsonType, `{"a":1,"sent\u005fat":{"b":[2]},"sent_at":3}`, `{"a":1}`},
		{jsonType, `{"sent_at":1}`, `{}`},
		{jsonType, `{"meta":{"try":1,"id":2},"try":3}`, `{"meta":{"id":2},"try":3}`},
		{jsonType, `{"meta":[{"try":1},5,[],{"try":2,"id":","}]}`, `{"meta":[{},5,[],{"id":","}]}`},
		{jsonType, `[{"sent_at":1,"a":1},{"a":2}]`, `[{"a":1},{"a":2}]`},
		{jsonType, `{"Sent_At":1,"payee":{"sent_at":1},"note":"sent_at","meta":7}`, unchanged},
		{jsonType, `{"sent_at":1,"a":1}{"a":2}`, unchanged},
		{jsonType, `{"sent_at":1,"a":`, unchanged},
		{jsonType, `{"sent_at":1,"meta":[}`, unchanged},
		{jsonType + "; charset=utf-16", `{"sent_at":1}`, unchanged},
		{formType, "a=1&sent%5Fat=Mon 9:00&meta%5Btry%5D=2&b=sent_at", "a=1&b=sent_at"},
		{formType, "sent_at=1", ""},
		{formType, "sent_at=1;amount=5", unchanged},
		{formType, `{"url":"a&sent_at=1","amount":5}`, unchanged},
		{partsType, part("sent_at", "1") + part("a", "2") + "--B--\r\n", part("a", "2") + "--B--\r\n"},
		{partsType, part("a", "x"+part("sent_at", "1")) + "--B--\r\n", unchanged},
		{"text/plain", "sent_at=1", unchanged},
	} {
		if c.want == unchanged {
			c.want = c.body
		}
		assert.Equal(t, c.want, string(testIgnored.fromBody(http.Header{"Content-Type": {c.media}}, []byte(c.body))), c.body)
	}
}

func TestIgnoredFieldsAreCutFromTheQuery(t *testing.T) {
	for target, want := range map[string]string{
		"/a?sent_at=1": "/a", "/a?n=1&sent_at=1&m=2": "/a?n=1&m=2", "/sent_at": "/sent_at", "/a?sent_at_2=1": "/a?sent_at_2=1",
	} {
		assert.Equal(t, want, testIgnored.fromTarget(target))
	}
}

// FuzzIgnoredJSON compares the filter with deleting the member from a decoded object.
func FuzzIgnoredJSON(f *testing.F) {
	f.Add([]byte(`{"a":[1,{"sent_at":2}],"sent_at":{"b":1e400},"c":"\u00e9"}`))
	decode := func(text []byte) (object map[string]any, err error) {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		err = decoder.Decode(&object)
		return object, err
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		rest := ignoredFields{"sent_at"}.fromJSON(body)
		want, err := decode(body)
		if err != nil || bytes.Equal(rest, body) {
			return
		}
		delete(want, "sent_at")
		got, err := decode(rest)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	})
}
