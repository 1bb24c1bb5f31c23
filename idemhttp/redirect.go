package idemhttp

import (
	"net/http"
	"path"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// conflict answers a request whose key is held under another fingerprint.
//
// A 307 or 308 from the handler releases the key, and the client claims it again
// under the new path. A retry to the first path then conflicts, and the handler
// cannot be asked whether it would redirect, since it might act instead.
func (x *exchange) conflict(holder *idem.Record) *Problem {
	_, held, _ := strings.Cut(holder.Operation, " ")
	own, query, hasQuery := strings.Cut(target(x.r), "?")
	moved := *x.r
	if moved.RequestURI = held; hasQuery {
		moved.RequestURI += "?" + query
	}
	if held == own || !x.matches(&moved, holder) {
		return keyReused(holder, "a retry must have the same method, URL and body")
	}

	// Routers redirect between the spellings of one path. Any other may be another resource.
	clean := path.Clean(held)
	switch {
	case clean != path.Clean(own):
	case holder.State == idem.StateInFlight: // either request may be the one that is redirected
		return inFlight().identifying(holder)
	case held == clean || held == clean+"/":
		// Not the holder's response: its path may have authorisation of its own.
		http.Redirect(x.w, x.r, moved.RequestURI, http.StatusTemporaryRedirect)
		return nil
	}
	return keyReused(holder, "it was the same request at another path; if this one was redirected there, retry it there")
}

// matches reports whether rec was stored for r with this exchange's body, by any release.
func (x *exchange) matches(r *http.Request, rec *idem.Record) bool {
	body := x.body.bytes()
	return rec.Fingerprint == fingerprint(r, body, x.FingerprintHeaders) ||
		versionsMayDiffer(r) && rec.Fingerprint == formerFingerprint(r, body, x.FingerprintHeaders)
}
