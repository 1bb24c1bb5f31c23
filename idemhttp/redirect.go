package idemhttp

import (
	"net/http"
	"path"
	"strings"

	"github.com/idemkv/idemkv"
)

// conflict answers a request whose key is held under another fingerprint.
//
// A 307 or 308 from the handler releases the key, and the client claims it again
// under the new path. A retry to the first path then conflicts, and the handler
// cannot be asked whether it would redirect, since it might act instead.
func (x *exchange) conflict(holder *idemkv.Record) *Problem {
	_, held, _ := strings.Cut(holder.Operation, " ")
	own, query, hasQuery := strings.Cut(target(x.r), "?")
	moved := *x.r
	if moved.RequestURI = held; hasQuery {
		moved.RequestURI += "?" + query
	}
	if held == own || fingerprint(&moved, x.body.bytes(), x.FingerprintHeaders) != holder.Fingerprint {
		return newProblem(CodeKeyReused, "a retry must have the same method, URL and body; a new request needs a new key")
	}

	// Routers redirect between the spellings of one path. Any other may be another resource.
	clean := path.Clean(held)
	switch {
	case clean != path.Clean(own):
	case holder.State == idemkv.StateInFlight: // either request may be the one that is redirected
		return inFlight()
	case held == clean || held == clean+"/":
		// Not the holder's response: its path may have authorisation of its own.
		http.Redirect(x.w, x.r, moved.RequestURI, http.StatusTemporaryRedirect)
		return nil
	}
	return newProblem(CodeKeyReused, "the key was used for the same request at another path; if this one was redirected there, retry it there, and not with a new key")
}
