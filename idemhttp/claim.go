package idemhttp

import "github.com/idemkv/idemkv"

// claimKey asks the store for the request's key.
func (x *exchange) claimKey() (idemkv.Claim, error) {
	return x.store.Claim(x.r.Context(), x.req)
}
