package crypt

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFramesAreBoundToTheirBytesAndNumber(t *testing.T) {
	keys := new(Keyring)
	keys.AddKey()
	sealed := keys.NewSealer().Seal(nil, 5, []byte("frame"))
	assert.NotEqual(t, sealed[prefixSize:], keys.NewSealer().Seal(nil, 5, []byte("frame"))[prefixSize:], "a reused number must not reuse a key")

	keys.AddKey()
	master := make([]byte, KeySize)
	keys, err := Unwrap(master, keys.Wrap(master))
	require.NoError(t, err)
	frame, err := keys.Open(nil, 5, sealed)
	require.NoError(t, err)
	assert.Equal(t, "frame", string(frame))

	_, err = keys.Open(nil, 6, sealed)
	assert.ErrorIs(t, err, ErrAuthentication)
	for i := range sealed {
		altered := slices.Clone(sealed)
		altered[i] ^= 1
		for _, bad := range [][]byte{altered, sealed[:i]} {
			_, err = keys.Open(nil, 5, bad)
			assert.ErrorIs(t, err, ErrAuthentication)
		}
	}
}
