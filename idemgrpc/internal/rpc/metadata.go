package rpc

import (
	"maps"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/internal/frontend"
)

// Metadata is a header or a trailer as grpc-go has it: names are in lower case, and
// the values of a name that ends in "-bin" are raw bytes.
type Metadata = map[string][]string

// BinarySuffix ends the names whose values travel in base64.
const BinarySuffix = "-bin"

func isMetadataName(name string) bool {
	return name != "" && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-_.") == ""
}

// forRetries returns md without credentials, and without what describes one exchange or the transport.
func forRetries(md Metadata) Metadata {
	if len(md) == 0 {
		return nil
	}
	kept := make(Metadata, len(md))
	for _, spelled := range slices.Sorted(maps.Keys(md)) {
		if name := strings.ToLower(spelled); len(md[spelled]) > 0 && !isForTransport(name) && !frontend.IsForFirstCaller(strings.TrimSuffix(name, BinarySuffix)) {
			kept[name] = append(kept[name], md[spelled]...)
		}
	}
	return kept
}

// isForTransport reports whether a name is the libraries' own. A handler has such
// names when it relays the metadata of a call upstream.
func isForTransport(name string) bool {
	switch name {
	case "content-type", "content-length", "content-encoding", "accept-encoding", "trailer", MetadataKey, MetadataKeyAlias:
		return true
	}
	return strings.HasPrefix(name, "grpc-") || strings.HasPrefix(name, "connect-") || strings.HasPrefix(name, ":")
}
