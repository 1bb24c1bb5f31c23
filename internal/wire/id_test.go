package wire

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var idSizes = map[string]int{
	"":                                     1,
	"order-1":                              8,
	"00ff":                                 3,
	"00FF":                                 5,
	"0ff":                                  4,
	"9f86d081884c7d659a2feaa0c55ad015":     17,
	"123e4567-e89b-12d3-a456-426614174000": 17,
	"123E4567-E89B-12D3-A456-426614174000": 17,
	"123e4567-E89B-12d3-a456-426614174000": 38,
	"123e4567-e89b-12d3-a456_426614174000": 38,
	"123e4567-e89b-12d3-a4564-26614174000": 38,
	"123e45670e89b012d30a4560426614174000": 19,
}

func TestIDsArePackedWhereThatLosesNothing(t *testing.T) {
	for id, size := range idSizes {
		assert.Len(t, AppendID(nil, id), size, id)
	}
}

func FuzzID(f *testing.F) {
	for id := range idSizes {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		r := NewReader(append(AppendID(append(make([]byte, 0, 64), 7), id), 9))
		require.Equal(t, byte(7), r.Byte())
		require.Equal(t, id, string(r.ID(nil)))
		require.Equal(t, []byte{9}, r.Rest())
		require.False(t, r.Bad())

		r = NewReader([]byte(id))
		require.LessOrEqual(t, len(r.ID(nil)), 3*len(id))
	})
}
