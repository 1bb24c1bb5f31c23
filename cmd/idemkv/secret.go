package main

import (
	"encoding/base64"
	"encoding/hex"
	"os"
	"strings"

	"github.com/idemkv/idemkv/internal/crypt"
)

const maxSecretBytes = 64 << 10

// A secret is the content of a file or of an environment variable. Its errors
// name the source, and never the content.
type secret struct {
	source string
	data   []byte
}

// readSecret prefers the file. It returns nil if there is neither.
func readSecret(flag, path, variable string) (*secret, error) {
	if path != "" {
		data, err := readInput(flag, path, maxSecretBytes)
		return &secret{path, data}, err
	}
	if value, ok := os.LookupEnv(variable); ok {
		return &secret{variable, []byte(value)}, nil
	}
	return nil, nil
}

func (s *secret) token() (string, error) {
	text, err := decodeText(s.data)
	text = strings.TrimSpace(text)
	if err != nil || text == "" || strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", usage("%s must hold a token and nothing else: one word of ASCII", s.source)
	}
	return text, nil
}

// encryptionKey tells the forms of a key apart by their lengths, which differ.
func (s *secret) encryptionKey() ([]byte, error) {
	if len(s.data) == crypt.KeySize {
		return s.data, nil
	}
	text, err := decodeText(s.data)
	if line := strings.TrimRight(text, "\r\n"); err == nil && len(line) == crypt.KeySize {
		return []byte(line), nil
	}
	text = strings.TrimRight(strings.Join(strings.Fields(text), ""), "=") // xxd and base64 wrap their lines
	for _, decode := range []func(string) ([]byte, error){hex.DecodeString, base64.RawStdEncoding.DecodeString, base64.RawURLEncoding.DecodeString} {
		if key, err := decode(text); err == nil && len(key) == crypt.KeySize {
			return key, nil
		}
	}
	return nil, usage("%s must hold an encryption key and nothing else: 32 raw bytes, 64 hex digits or 44 characters of base64", s.source)
}

// readEncryptionKey returns nil if there is neither the file nor the variable.
func readEncryptionKey(flag, path, variable string) ([]byte, error) {
	s, err := readSecret(flag, path, variable)
	if s == nil || err != nil {
		return nil, err
	}
	return s.encryptionKey()
}

func (a *app) encryptionKey() ([]byte, error) {
	return readEncryptionKey("--encryption-key-file", a.EncryptionKeyFile, "IDEMKV_ENCRYPTION_KEY")
}
