package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/require"
)

// FuzzJSONScanner holds the scanner to the grammar of a general decoder. The value
// is also put in an array, so that strings meet the path that reads whole words.
func FuzzJSONScanner(f *testing.F) {
	for _, value := range []string{
		"0", "-0", "-", "01", "1.", ".1", "1.5e-7", "1e", "1E+", "+1", "true", "tru", "truex", "null", "nul", "false", "\x00", "1\x00",
		`""`, `"`, `"\"`, `"\\"`, `"\\\"\\"`, `"\x"`, `"\ud83d\ude00"`, `"\ud83d"`, "\"\x1f\"", "\"\x7f !#\"", "\"\xc3\"", `"12345678é"`,
		"[]", "[ ]", "[,]", "[1,]", "[1 2]", "[}", "]", "{}", "{]", `{"a"}`, `{"a":}`, `{"a":1,}`, `{1:1}`, `{"a":1:2}`, `{"a" : [{}]}`, "1,2",
	} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		for _, body := range []string{value, "[" + value + "]        "} {
			_, ok := digestJSON(slices.Clip([]byte(body)))
			valid := jsontext.Value(body).IsValid(jsontext.AllowDuplicateNames(true))
			mayLackForm := len(body) > maxJSONDepth || strings.Contains(body, "{") && (!isASCII([]byte(body)) || strings.Contains(body, `\u`))
			require.True(t, ok == valid || valid && mayLackForm, "%q", body)
		}
	})
}

// TestMembersSortAsDocumented covers both sorts, and objects on both sides of maxInlineObject.
func TestMembersSortAsDocumented(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 0))
	pieces := []string{"a", "A", "z", "Z", "@", "[", "`", "{", "\x7f", "a long prefix "}
	lowerName := func(member []byte) []byte {
		return append(bytes.ToLower(member[:bytes.IndexByte(member, endOfString)]), endOfString)
	}
	for range 300 {
		var sent []string
		var members [][]byte
		for i := range 1 + random.IntN(1<<random.IntN(12)) {
			name := ""
			for range random.IntN(5) {
				name += pieces[random.IntN(len(pieces))]
			}
			sent = append(sent, fmt.Sprintf(`"%s":%d`, name, i))
			members = append(members, fmt.Appendf(nil, "\"%s\xff%d,", name, i))
		}
		slices.SortStableFunc(members, func(a, b []byte) int { return bytes.Compare(lowerName(a), lowerName(b)) })
		joined := bytes.Join(members, nil)
		want := fmt.Appendf(nil, "{%s}", joined)
		if len(joined) > maxInlineObject {
			want = fmt.Appendf(nil, "#%s", sha256.Sum256(joined))
		}
		got, _ := digestJSON([]byte("{" + strings.Join(sent, ",") + "}"))
		require.Equal(t, sha256.Sum256(want), got, sent)
	}
}

func TestCaseTwinsInALargeObject(t *testing.T) {
	var others strings.Builder
	for i := range 10 * fewMembers {
		fmt.Fprintf(&others, `"имя%d":0,`, i)
	}
	for last, want := range map[string]bool{"ИМЯ": true, "ИМЯ77": false, "\u212a": false} {
		_, ok := digestJSON(fmt.Appendf(nil, `{"k":0,%s"%s":0}`, &others, last))
		require.Equal(t, want, ok, last)
	}
}
