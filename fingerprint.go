package idemkv

import (
	"bytes"
	"crypto/sha256"
)

// A Fingerprint stands for a request's payload, which is never stored. The zero
// value is ErrInvalid, so that nobody turns the comparison off by forgetting it.
type Fingerprint [sha256.Size]byte

// FingerprintOf returns the SHA-256 of payload.
func FingerprintOf(payload []byte) Fingerprint { return sha256.Sum256(payload) }

// KeyOnly is the fingerprint of a request for which the key alone decides:
// neither operation nor payload is compared. A record that it created conflicts
// with a request that has a real fingerprint, as that asks for a comparison
// which cannot be made.
var KeyOnly = Fingerprint(bytes.Repeat([]byte{0xff}, sha256.Size))
