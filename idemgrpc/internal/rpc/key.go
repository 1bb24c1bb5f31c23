package rpc

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dunglas/httpsfv"
)

// maxKeyLength is the most characters that a key can have, as in idemhttp.
const maxKeyLength = 255

// maxKeyValueBytes admits the longest key with every character escaped, and some parameters.
const maxKeyValueBytes = 4 * maxKeyLength

var errKeyTooLong = fmt.Errorf("the key has more than %d characters", maxKeyLength)

// A Lookup returns the values of one name, given in lower case, in a request's metadata.
type Lookup func(name string) []string

func (l Lookup) keyValues() []string {
	values := l(MetadataKey)
	if alias := l(MetadataKeyAlias); len(alias) > 0 {
		return slices.Concat(values, alias)
	}
	return values
}

// parseKey returns the one key that values spell, or "" if there are none.
func parseKey(values []string) (key string, err error) {
	for i, value := range values {
		spelled, err := parseKeyValue(value)
		if err != nil {
			return "", err
		}
		if i > 0 && spelled != key {
			return "", errors.New("the call has several different keys")
		}
		key = spelled
	}
	return key, nil
}

func parseKeyValue(value string) (string, error) {
	key := strings.Trim(value, " \t")
	switch {
	case len(key) > maxKeyValueBytes:
		return "", errKeyTooLong
	case !printable(key):
		return "", errors.New("the key has a character that is not printable ASCII")
	case strings.HasPrefix(key, `"`):
		item, err := httpsfv.UnmarshalItem([]string{key})
		if err != nil {
			return "", errors.New("the key starts with a quote but is not one quoted string")
		}
		key, _ = item.Value.(string)
	case strings.Contains(key, ","): // proxies join repeated values with commas
		return "", errors.New("a comma could separate two keys; send one key, in double quotes if it has a comma")
	}
	switch {
	case key == "":
		return "", errors.New("the key is empty")
	case len(key) > maxKeyLength:
		return "", errKeyTooLong
	}
	return key, nil
}

// spellKey returns the value that parseKey reads as key.
func spellKey(key string) (string, error) {
	if read, err := parseKeyValue(key); err == nil && read == key {
		return key, nil
	}
	quoted, err := httpsfv.Marshal(httpsfv.NewItem(key))
	if err != nil {
		return "", errors.New("the key has a character that is not printable ASCII")
	}
	_, err = parseKeyValue(quoted)
	return quoted, err
}

func printable(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' })
}
