// Package idemhttp makes HTTP requests safe to retry, with the Idempotency-Key
// header of draft-ietf-httpapi-idempotency-key-header.
//
// On the server, [New] returns middleware that runs a handler at most once for a
// key and replays its response, and [NewLookup] lets a client ask what became of
// a request. On the client, [Transport] sets keys and retries with them.
//
// A replay skips the handler, so authentication and authorisation go outside the
// middleware.
//
// The modules idemgin, idemecho and idemfiber have the same middleware for Gin, Echo
// and Fiber. They are built on [Adapter].
//
// The manual is docs/http.md. The error codes and the stored formats are in
// docs/http-protocol.md.
package idemhttp

// The headers of the protocol.
const (
	// HeaderKey carries a request's key, bare or as a quoted string. The middleware
	// and lookups read X-Idempotency-Key in the same way.
	HeaderKey = "Idempotency-Key"
	// HeaderRequestID names a request in logs. The middleware returns the one it used.
	HeaderRequestID = "X-Request-Id"
	// HeaderReplayed is "true" if the answer comes from the store and the handler did not run.
	HeaderReplayed = "Idempotent-Replayed"
	// HeaderOriginalRequestID comes with a replay, and names the first request.
	HeaderOriginalRequestID = "Idempotency-Original-Request-Id"
	// HeaderOriginalTime comes with a replay: when the first request claimed the key, in RFC 3339.
	HeaderOriginalTime = "Idempotency-Original-Time"
	// HeaderExpires comes with a replay: when the key becomes free again, in RFC 3339.
	HeaderExpires = "Idempotency-Expires"
	// HeaderStored is "false" on a real response that a retry may not get again.
	HeaderStored = "Idempotency-Stored"
	// HeaderMayHaveActed is "true" on a response whose status suggests that nothing happened, though something may have.
	HeaderMayHaveActed = "Idempotency-May-Have-Acted"
)
