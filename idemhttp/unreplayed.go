package idemhttp

import (
	"net/http"
	"strings"
)

// firstCallerOnly are the response headers that are neither stored nor replayed, with
// or without "X-" before them. They are whole names and not patterns, because a header
// like Payment-Token or Payment-Request-Id may be the very answer that a retry needs.
var firstCallerOnly = []string{
	// Credentials.
	"Set-Cookie", "Set-Cookie2", "Cookie", "Authorization", "Authentication-Info", "DPoP-Nonce",
	"Proxy-Authenticate", "Proxy-Authentication-Info", "Proxy-Authorization",
	"Api-Key", "Auth-Token", "Access-Token", "Refresh-Token", "Id-Token", "Session-Token", "Session-Id",
	"Subject-Token", "Amz-Security-Token", "CSRF-Token", "CSRFToken", "XSRF-Token",

	// About one connection.
	"Connection", "Keep-Alive", "Proxy-Connection", "TE", "Transfer-Encoding", "Upgrade",

	// About one exchange: its time, its names in logs and traces, and the quota that it left.
	"Date", "Age", "Server-Timing", "Runtime", "Response-Time", "Envoy-Upstream-Service-Time",
	"Request-Id", "Correlation-Id", "Trace-Id", "Traceparent", "Tracestate", "Traceresponse",
	"B3", "B3-TraceId", "B3-SpanId", "B3-ParentSpanId", "B3-Sampled", "Cloud-Trace-Context", "CF-Ray",
	"Amzn-RequestId", "Amzn-Trace-Id", "Amz-Request-Id",
	"RateLimit", "RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset",
	HeaderReplayed, HeaderOriginalRequestID, HeaderOriginalTime, HeaderExpires, HeaderStored,
}

// isForFirstCaller reports whether a header or trailer is kept from retries.
func isForFirstCaller(name string) bool {
	name = strings.TrimPrefix(name, http.TrailerPrefix)
	if len(name) > 2 && strings.EqualFold(name[:2], "X-") {
		name = name[2:]
	}
	return containsFold(firstCallerOnly, name)
}
