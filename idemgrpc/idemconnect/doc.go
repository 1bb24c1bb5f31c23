// Package idemconnect makes unary calls of connect-go safe to retry, with a key in their headers, on
// the Connect, gRPC and gRPC-Web protocols. It shares its logic and its stored formats with
// package idemgrpc, and does not compile grpc-go.
//
// On the server, [NewServerInterceptor] runs a handler at most once for a key and replays its
// answer. On the client, [NewClientInterceptor] gives each call a key.
//
// A replay skips the handler, so authentication and authorisation go before the interceptor.
//
// The manual is docs/grpc.md.
package idemconnect
