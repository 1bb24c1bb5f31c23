// Package idemgrpc makes unary calls of grpc-go safe to retry, with a key in their metadata.
// Package idemconnect does the same for connect-go, and the two can serve each other.
//
// On the server, [ServerOptions] installs interceptors that run a handler at most once for a
// key and replay its answer. On the client, [DialOptions] gives each call a key, which stays
// the same through the retries of a service config.
//
// A replay skips the handler, so authentication and authorisation go before these interceptors.
//
// The manual is docs/grpc.md.
package idemgrpc
