// Package rpc is the logic under the interceptors of idemgrpc and idemconnect. It imports
// neither grpc-go nor connect-go: each of those packages translates its library's calls
// into an [Incoming] or an [Outgoing], and its answers to and from a [Response].
package rpc

// The metadata of the protocol. The names are those of idemhttp's headers.
const (
	MetadataKey               = "idempotency-key"
	MetadataRequestID         = "x-request-id"
	MetadataReplayed          = "idempotent-replayed"
	MetadataOriginalRequestID = "idempotency-original-request-id"
	MetadataOriginalTime      = "idempotency-original-time"
	MetadataExpires           = "idempotency-expires"
	MetadataStored            = "idempotency-stored"
	MetadataMayHaveActed      = "idempotency-may-have-acted"

	// MetadataKeyAlias is the older name of MetadataKey.
	MetadataKeyAlias = "x-idempotency-key"

	// metadataPushback tells a gRPC client's retry policy how long to wait, or, if negative, to stop.
	metadataPushback = "grpc-retry-pushback-ms"
)
