package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// TestMembersSortAsDocumented covers objects on both sides of maxInlineObject.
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
	for i := range 480 {
		fmt.Fprintf(&others, `"имя%d":0,`, i)
	}
	for last, want := range map[string]bool{"ИМЯ": true, "ИМЯ77": false, "\u212a": false} {
		_, ok := digestJSON(fmt.Appendf(nil, `{"k":0,%s"%s":0}`, &others, last))
		require.Equal(t, want, ok, last)
	}
}
