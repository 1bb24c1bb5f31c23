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
	encrypted := keys.NewEncrypter().Encrypt(nil, 5, []byte("frame"))
	assert.NotEqual(t, encrypted[prefixSize:], keys.NewEncrypter().Encrypt(nil, 5, []byte("frame"))[prefixSize:], "a reused number must not reuse a key")

	keys.AddKey()
	master := make([]byte, KeySize)
	keys, err := Unwrap(master, keys.Wrap(master))
	require.NoError(t, err)
	frame, err := keys.Decrypt(nil, 5, encrypted)
	require.NoError(t, err)
	assert.Equal(t, "frame", string(frame))

	_, err = keys.Decrypt(nil, 6, encrypted)
	assert.ErrorIs(t, err, ErrAuthentication)
	for i := range encrypted {
		altered := slices.Clone(encrypted)
		altered[i] ^= 1
		for _, bad := range [][]byte{altered, encrypted[:i]} {
			_, err = keys.Decrypt(nil, 5, bad)
			assert.ErrorIs(t, err, ErrAuthentication)
		}
	}
}
