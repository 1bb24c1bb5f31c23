package frontend

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/dunglas/httpsfv"

	"github.com/idemkv/idemkv/idem"
)

// MaxKeyLength is the most characters that a key can have.
const MaxKeyLength = 255

// maxKeyLineBytes admits the longest key with every character escaped, and some parameters.
const maxKeyLineBytes = 4 * MaxKeyLength

var errKeyTooLong = fmt.Errorf("the key has more than %d characters", MaxKeyLength)

// ParseKey returns the key that the values of a header or of metadata spell, or
// "" if there are none.
func ParseKey(lines []string) (string, error) {
	var key string
	for i, line := range lines {
		spelled, err := ParseKeyLine(line)
		if err != nil {
			return "", err
		}
		if i > 0 && spelled != key {
			return "", errors.New("the request has several different keys, in Idempotency-Key or X-Idempotency-Key")
		}
		key = spelled
	}
	return key, nil
}

// ParseKeyLine reads one key, which can be bare or quoted.
func ParseKeyLine(line string) (string, error) {
	key := strings.Trim(line, " \t")
	switch {
	case len(key) > maxKeyLineBytes:
		return "", errKeyTooLong
	case !Printable(key):
		return "", errors.New("the key has a character that is not printable ASCII")
	case strings.HasPrefix(key, `"`):
		item, err := httpsfv.UnmarshalItem([]string{key})
		if err != nil {
			return "", errors.New("the key starts with a quote but is not one quoted string")
		}
		key, _ = item.Value.(string)
	case strings.Contains(key, ","):
		// Proxies join repeated headers with commas.
		return "", errors.New("a comma could separate two keys; send one key, in double quotes if it has a comma")
	}
	if key == "" {
		return "", errors.New("the key is empty")
	}
	return key, CheckKeyLength(key)
}

// CheckKeyLength refuses a key of more than MaxKeyLength characters.
func CheckKeyLength(key string) error {
	if len(key) > MaxKeyLength && utf8.RuneCountInString(key) > MaxKeyLength {
		return errKeyTooLong
	}
	return nil
}

// Printable reports whether s is printable ASCII, and so can stand in a header or a log.
func Printable(s string) bool {
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return false
		}
	}
	return true
}

// RequestID returns id, or a random one if id cannot be stored and shown.
func RequestID(id string) string {
	if id == "" || len(id) > idem.MaxRequestIDBytes || !Printable(id) {
		return rand.Text()
	}
	return id
}
