// Package crypt encrypts the log's frames with AES-256-GCM.
//
// The user's master key only wraps the store's random data keys, so changing it
// rewrites no frame. A frame is encrypted under a key that HKDF-SHA-256 derives
// from a data key and a random salt, with the frame's number as the nonce. A
// salt serves one segment of one log for one run of one process: no nonce
// repeats even if a crash or a restore reuses frame numbers, and no derived key
// covers more than a segment, however long a master key is in use.
package crypt

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/fips140"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/idemkv/idemkv/idem"
)

// KeySize is the length of a master key.
const KeySize = 32

const (
	generationSize = 4
	prefixSize     = generationSize + 16 // the data key's number and the salt
	tagSize        = 16

	// Overhead is how much longer a frame becomes.
	Overhead = prefixSize + tagSize
)

// ErrAuthentication is returned for data that was altered or belongs to another key.
var ErrAuthentication = errors.New("authentication failed")

// fipsOnly is read as the program starts. A later answer would hold only for the goroutine
// that asks, which may be exempt, while every caller of the store derives keys.
var fipsOnly = fips140.Enforced()

// CheckAllowed returns an error if this process may not encrypt under master, which is nil
// for a plain store. Call it before using a Keyring, which would panic. In FIPS 140-only
// mode Go allows GCM only with random nonces, and the stored format has no room for one.
func CheckAllowed(master []byte) error {
	if master != nil && fipsOnly {
		return fmt.Errorf("%w: EncryptionKey needs AES-GCM with counted nonces, which GODEBUG=fips140=only forbids; "+
			"use a plain store on an encrypted volume", idem.ErrInvalid)
	}
	return nil
}

// A Keyring holds a store's data keys, oldest first. The zero value is empty.
type Keyring struct {
	keys    []byte
	derived [4096]atomic.Pointer[Encrypter] // by salt; deriving costs more than decrypting a frame
}

// Unwrap opens what Wrap returned.
func Unwrap(master, wrapped []byte) (*Keyring, error) {
	keys, err := must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(master)))).Open(nil, nil, wrapped, nil)
	if err != nil || len(keys) == 0 {
		return nil, ErrAuthentication
	}
	return &Keyring{keys: keys}, nil
}

// Wrap returns the data keys encrypted under master.
func (k *Keyring) Wrap(master []byte) []byte {
	return must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(master)))).Seal(nil, nil, k.keys, nil)
}

// Sign returns a code for text that only a holder of these keys can make. AddKey does not change it.
func (k *Keyring) Sign(text string) []byte {
	return must(hkdf.Key(sha256.New, k.keys[:KeySize], nil, "idemkv signature "+text, tagSize))
}

// AddKey adds the data key that new Encrypters use. The keyring must not be in use.
func (k *Keyring) AddKey() {
	key := make([]byte, KeySize)
	_, _ = rand.Read(key) // never fails
	k.keys = append(k.keys, key...)
}

// An Encrypter encrypts frames under one derived key.
type Encrypter struct {
	prefix [prefixSize]byte
	aead   cipher.AEAD
}

// NewEncrypter returns an Encrypter with a fresh salt.
func (k *Keyring) NewEncrypter() *Encrypter {
	var prefix [prefixSize]byte
	binary.LittleEndian.PutUint32(prefix[:], uint32(len(k.keys)/KeySize-1))
	_, _ = rand.Read(prefix[generationSize:]) // never fails
	return k.encrypter(prefix)
}

// encrypter returns nil if prefix names no data key.
func (k *Keyring) encrypter(prefix [prefixSize]byte) *Encrypter {
	salt := prefix[generationSize:]
	cached := &k.derived[int(binary.LittleEndian.Uint16(salt))%len(k.derived)]
	if s := cached.Load(); s != nil && s.prefix == prefix {
		return s
	}
	generation := uint64(binary.LittleEndian.Uint32(prefix[:]))
	if generation >= uint64(len(k.keys)/KeySize) {
		return nil
	}
	key := must(hkdf.Key(sha256.New, k.keys[generation*KeySize:][:KeySize], salt, "idemkv frame", KeySize))
	s := &Encrypter{prefix: prefix, aead: must(cipher.NewGCM(must(aes.NewCipher(key))))}
	cached.Store(s)
	return s
}

// Encrypt appends the encrypted frame to dst. Each number may be used only once.
func (s *Encrypter) Encrypt(dst []byte, number uint64, frame []byte) []byte {
	return s.aead.Seal(append(dst, s.prefix[:]...), nonce(number), frame, nil)
}

// Decrypt appends the decrypted frame to dst.
func (k *Keyring) Decrypt(dst []byte, number uint64, encrypted []byte) ([]byte, error) {
	if len(encrypted) < Overhead {
		return nil, ErrAuthentication
	}
	s := k.encrypter([prefixSize]byte(encrypted))
	if s == nil {
		return nil, ErrAuthentication
	}
	frame, err := s.aead.Open(dst, nonce(number), encrypted[prefixSize:], nil)
	if err != nil {
		return nil, ErrAuthentication
	}
	return frame, nil
}

func nonce(number uint64) []byte {
	return binary.BigEndian.AppendUint64(make([]byte, 4, 12), number)
}

// must is for constructors that fail only on a key of the wrong length, or where CheckAllowed does.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
