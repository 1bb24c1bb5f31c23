package idemhttp

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/dunglas/httpsfv"
)

// MaxKeyLength is the most characters that a key can have.
const MaxKeyLength = 255

// headerKeyAlias is the older name of HeaderKey, which Go's own transport also takes for a key.
const headerKeyAlias = "X-Idempotency-Key"

// maxKeyLineBytes admits the longest key with every character escaped, and some parameters.
const maxKeyLineBytes = 4 * MaxKeyLength

var errKeyTooLong = fmt.Errorf("the key has more than %d characters", MaxKeyLength)

// hasKey reports whether a request has a header for a key, valid or not.
func hasKey(header http.Header) bool {
	return len(header[HeaderKey]) > 0 || len(header[headerKeyAlias]) > 0
}

// headerKey returns the key in a request's header, or "" if there is none.
func headerKey(header http.Header) (string, error) {
	lines := header[HeaderKey]
	if alias := header[headerKeyAlias]; len(alias) > 0 {
		lines = slices.Concat(lines, alias)
	}
	return parseKey(lines)
}

// parseKey returns the key that the lines of an Idempotency-Key header spell, or
// "" if there are none.
func parseKey(lines []string) (string, error) {
	var key string
	for i, line := range lines {
		spelled, err := parseKeyLine(line)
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

func parseKeyLine(line string) (string, error) {
	key := strings.Trim(line, " \t")
	switch {
	case len(key) > maxKeyLineBytes:
		return "", errKeyTooLong
	case !printable(key):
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
	return key, checkKeyLength(key)
}

func checkKeyLength(key string) error {
	if len(key) > MaxKeyLength && utf8.RuneCountInString(key) > MaxKeyLength {
		return errKeyTooLong
	}
	return nil
}

func printable(s string) bool {
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return false
		}
	}
	return true
}
