package frontend

import (
	"net/http"
	"slices"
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
	"Idempotent-Replayed", "Idempotency-Original-Request-Id", "Idempotency-Original-Time", "Idempotency-Expires",
	"Idempotency-Stored", "Idempotency-May-Have-Acted",
}

// IsForFirstCaller reports whether a header or trailer is kept from retries.
func IsForFirstCaller(name string) bool {
	name = strings.TrimPrefix(name, http.TrailerPrefix)
	if len(name) > 2 && strings.EqualFold(name[:2], "X-") {
		name = name[2:]
	}
	return ContainsFold(firstCallerOnly, name)
}

// ContainsFold reports whether names has name, in any case.
func ContainsFold(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return len(n) == len(name) && strings.EqualFold(n, name) })
}
