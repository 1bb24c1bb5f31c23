package idemhttp

import (
	"errors"
	"net/http"
	"path"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// claim asks for the key. If its outcome is unknown, it tries Reconcile or SafeToRerun once.
// Neither gets a quarantined record, which may have been completed and has lost its checkpoint.
func (x *exchange) claim() (idem.Claim, error) {
	claim, err := x.claimKey()
	// The route would take unansweredInGin for its own checkpoint.
	if !errors.Is(err, idem.ErrIndeterminate) || string(claim.Record.Checkpoint) == unansweredInGin {
		return claim, err
	}
	ctx := x.r.Context()
	return frontend.Recovery{
		Store: x.store, Reconcile: x.Reconcile, ReconcileAfter: x.ReconcileAfter, MaxRunTime: x.MaxRunTime, SafeToRerun: x.SafeToRerun,
		Log: func(err error) {
			x.Logger.ErrorContext(ctx, "idemhttp: outcome not reconciled", "request_id", x.req.RequestID, "error", err)
		},
	}.Retry(ctx, x.req, claim, x.claimKey)
}

// maxBodyHashedTwice is the largest body whose former fingerprint is computed before
// the claim, which takes a few microseconds. For a larger body that waits for a conflict,
// so the store's metrics count one even if the record then matches.
const maxBodyHashedTwice = 8 << 10

// claimKey asks the store for the request's key. The record of this very request has another
// fingerprint if it was stored by an earlier release, or before the options left a part of
// the request out. Both count as a match.
func (x *exchange) claimKey() (idem.Claim, error) {
	ctx, narrowed := x.r.Context(), x.narrowsFingerprint()
	if x.KeyOnly || !narrowed && !versionsMayDiffer(x.r) {
		return x.store.Claim(ctx, x.req)
	}
	switch {
	case len(x.body) > maxBodyHashedTwice, x.req.FormerFingerprint != idem.Fingerprint{}:
	case narrowed:
		x.req.FormerFingerprint = fingerprint(x.r, x.body, x.FingerprintHeaders)
	default:
		x.req.FormerFingerprint = formerFingerprint(x.r, x.body, x.FingerprintHeaders)
	}
	claim, err := x.store.Claim(ctx, x.req)
	if !errors.Is(err, idem.ErrConflict) || !x.matches(x.r, &claim.Record) {
		return claim, err
	}
	x.req.FormerFingerprint = claim.Record.Fingerprint
	return x.store.Claim(ctx, x.req)
}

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
		return keyReused(holder, "a retry must have the same method, URL, media type and body")
	}

	// Routers redirect between the spellings of one path. Any other may be another resource.
	clean := path.Clean(held)
	switch {
	case clean != path.Clean(own):
	case holder.State == idem.StateInFlight: // either request may be the one that is redirected
		return inFlight().identifying(holder)
	case held == clean || held == clean+"/":
		// Do not replay the stored response: its path may have authorisation of its own.
		http.Redirect(x.w, x.r, moved.RequestURI, http.StatusTemporaryRedirect)
		return nil
	}
	return keyReused(holder, "it was the same request at another path; if this one was redirected there, retry it there")
}

// matches reports whether rec was stored for r with this exchange's body, by any release.
func (x *exchange) matches(r *http.Request, rec *idem.Record) bool {
	return rec.Fingerprint == x.fingerprint(r, x.body) ||
		x.narrowsFingerprint() && rec.Fingerprint == fingerprint(r, x.body, x.FingerprintHeaders) ||
		versionsMayDiffer(r) && rec.Fingerprint == formerFingerprint(r, x.body, x.FingerprintHeaders)
}
