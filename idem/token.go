package idem

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"log/slog"
)

// A Fence is the 128 random bits that tell one attempt from every other.
type Fence [16]byte

// NewFence returns a fresh Fence. It is for implementers of Store.
func NewFence() (fence Fence) {
	_, _ = rand.Read(fence[:]) // never fails
	return fence
}

// A Token proves ownership of an attempt. It can be marshalled, and stays valid
// across a restart. The marshalled forms contain the scope and the key; printing
// or logging a Token shows neither.
type Token struct {
	scope, key string
	fence      Fence
}

// Scope returns the scope of the token's record.
func (t Token) Scope() string { return t.scope }

// Key returns the key of the token's record.
func (t Token) Key() string { return t.key }

// IsZero reports whether t is the Token of a refused claim.
func (t Token) IsZero() bool { return t == Token{} }

// String hides the token. Use MarshalText to keep one.
func (t Token) String() string { return "idemkv.Token(hidden)" }

// GoString hides the token.
func (t Token) GoString() string { return t.String() }

// LogValue hides the token.
func (t Token) LogValue() slog.Value { return slog.StringValue(t.String()) }

const tokenVersion = 1

// MarshalBinary implements encoding.BinaryMarshaler. The zero Token is empty.
func (t Token) MarshalBinary() ([]byte, error) {
	if t.IsZero() {
		return []byte{}, nil
	}
	data := []byte{tokenVersion}
	for _, field := range []string{t.scope, t.key} {
		data = append(binary.AppendUvarint(data, uint64(len(field))), field...)
	}
	return append(data, t.fence[:]...), nil
}

// UnmarshalBinary implements encoding.BinaryUnmarshaler.
func (t *Token) UnmarshalBinary(data []byte) error {
	if len(data) == 0 {
		*t = Token{}
		return nil
	}
	scope, rest := cutField(data[1:])
	key, fence := cutField(rest)
	if data[0] != tokenVersion || len(fence) != len(Fence{}) {
		return fmt.Errorf("%w: not a whole token of version %d", ErrInvalid, tokenVersion)
	}
	if err := CheckIdentity(scope, key); err != nil {
		return err
	}
	*t = Token{scope, key, Fence(fence)}
	return nil
}

// cutField splits a length-prefixed string off data. It returns nothing if data is too short.
func cutField(data []byte) (field string, rest []byte) {
	size, n := binary.Uvarint(data)
	if n <= 0 || size > uint64(len(data)-n) {
		return "", nil
	}
	return string(data[n:][:size]), data[n:][size:]
}

// MarshalText implements encoding.TextMarshaler, with text that is safe in a URL.
func (t Token) MarshalText() ([]byte, error) {
	data, err := t.MarshalBinary()
	return base64.RawURLEncoding.AppendEncode(nil, data), err
}

// UnmarshalText implements encoding.TextUnmarshaler. It ignores surrounding white space.
func (t *Token) UnmarshalText(text []byte) error {
	data, err := base64.RawURLEncoding.AppendDecode(nil, bytes.TrimSpace(text))
	if err != nil {
		return fmt.Errorf("%w: not the text that Token.MarshalText returns: %w", ErrInvalid, err)
	}
	return t.UnmarshalBinary(data)
}
