package rpc

import (
	"errors"
	"slices"

	"github.com/dunglas/httpsfv"

	"github.com/idemkv/idemkv/internal/frontend"
)

// A Lookup returns the values of one name, given in lower case, in a request's metadata.
type Lookup func(name string) []string

func (l Lookup) keyValues() []string {
	values := l(MetadataKey)
	if alias := l(MetadataKeyAlias); len(alias) > 0 {
		return slices.Concat(values, alias)
	}
	return values
}

// spellKey returns the value that frontend.ParseKey reads as key.
func spellKey(key string) (string, error) {
	if read, err := frontend.ParseKeyLine(key); err == nil && read == key {
		return key, nil
	}
	quoted, err := httpsfv.Marshal(httpsfv.NewItem(key))
	if err != nil {
		return "", errors.New("the key has a character that is not printable ASCII")
	}
	_, err = frontend.ParseKeyLine(quoted)
	return quoted, err
}
