package idemhttp

import (
	"errors"

	"github.com/idemkv/idemkv/idem"
)

// maxBodyHashedTwice is the largest body whose version 1 fingerprint is computed in
// advance, which takes a few microseconds. A larger body is hashed again only after a
// conflict, at the price that the store counts one when an old record then matches.
const maxBodyHashedTwice = 8 << 10

// claimKey asks the store for the request's key. A record that an earlier release
// stored for this request has a version 1 fingerprint, which counts as a match too.
func (x *exchange) claimKey() (idem.Claim, error) {
	ctx, body := x.r.Context(), x.body.bytes()
	if x.KeyOnly || x.req.FormerFingerprint != (idem.Fingerprint{}) || !versionsMayDiffer(x.r) {
		return x.store.Claim(ctx, x.req)
	}
	if len(body) <= maxBodyHashedTwice {
		x.req.FormerFingerprint = formerFingerprint(x.r, body, x.FingerprintHeaders)
		return x.store.Claim(ctx, x.req)
	}
	claim, err := x.store.Claim(ctx, x.req)
	if !errors.Is(err, idem.ErrConflict) {
		return claim, err
	}
	x.req.FormerFingerprint = formerFingerprint(x.r, body, x.FingerprintHeaders)
	if x.req.FormerFingerprint != claim.Record.Fingerprint {
		return claim, err
	}
	return x.store.Claim(ctx, x.req)
}
