package idemhttp

import "net/http"

// A ServeMux leaves its route in Request.Pattern, where outer middleware such as otelhttp
// reads it afterwards. Behind this middleware the mux gets a copy of the request, or
// for a replay or a refusal is not called at all, so the route must be put there for it.

// setRoute tells outer middleware the route, if there is one.
func setRoute(r *http.Request, pattern string) {
	if pattern != "" && pattern != r.Pattern {
		r.Pattern = pattern
	}
}

// routeIn returns the route that h would choose for r, or "" if it cannot be asked.
func routeIn(h http.Handler, r *http.Request) (pattern string) {
	switch h := h.(type) {
	case *guard:
		return routeIn(h.next, r)
	case router:
		_, pattern = h.Handler(r)
	}
	return pattern
}

// A router is an http.ServeMux, or a type that embeds one.
type router interface {
	Handler(*http.Request) (h http.Handler, pattern string)
}
