package idemadmin

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// Access is a permission that a request needs. No kind includes another.
type Access string

// The kinds of access.
const (
	// Read is for get, find, unresolved and stats, which show no result or checkpoint.
	Read Access = "read"
	// Change is for resolve, resolve-many, erase and compact.
	Change Access = "change"
	// Backup is for backup and copy, which hold every key, checkpoint and result.
	Backup Access = "backup"
)

// An Authorizer decides on a request before its body is read. To allow it, return
// the name of the person or job that sent it; the observer gets that name before
// each reason. An error or an empty name refuses the request. The error goes to
// Options.Logger, and not to the caller.
type Authorizer func(r *http.Request, need Access) (actor string, err error)

// A Credential is a bearer token and what it allows.
type Credential struct {
	Actor string
	// Token is at least 16 characters that cannot be guessed, as from crypto/rand.Text.
	// White space around it, such as a file's last newline, does not count.
	Token  string
	Access []Access
}

const minTokenBytes = 16

// BearerTokens returns an Authorizer that accepts "Authorization: Bearer TOKEN",
// which is what the idemkv command sends.
func BearerTokens(credentials ...Credential) (Authorizer, error) {
	// Tokens are compared by digest, which takes the same time for any length.
	byDigest := make(map[[sha256.Size]byte]Credential)
	for i, c := range credentials {
		err := c.check()
		digest := digestOf(c.Token)
		if _, taken := byDigest[digest]; err == nil && taken {
			err = errors.New("has the Token of an earlier one")
		}
		if err != nil {
			return nil, fmt.Errorf("%w: credential %d (%q) %w", idem.ErrInvalid, i+1, c.Actor, err)
		}
		byDigest[digest] = Credential{Actor: c.Actor, Access: slices.Clone(c.Access)}
	}
	return func(r *http.Request, need Access) (string, error) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") {
			return "", errors.New("no bearer token")
		}
		given := digestOf(token)
		for digest, c := range byDigest {
			if subtle.ConstantTimeCompare(given[:], digest[:]) != 1 {
				continue
			}
			if !slices.Contains(c.Access, need) {
				return "", fmt.Errorf("%s has no %s access", c.Actor, need)
			}
			return c.Actor, nil
		}
		return "", errors.New("unknown bearer token")
	}, nil
}

func digestOf(token string) [sha256.Size]byte { return sha256.Sum256([]byte(strings.TrimSpace(token))) }

func (c Credential) check() error {
	switch length := len(strings.TrimSpace(c.Token)); {
	case c.Actor == "":
		return errors.New("has no Actor")
	case length < minTokenBytes:
		return fmt.Errorf("has a Token of %d characters, and needs %d or more", length, minTokenBytes)
	case len(c.Access) == 0:
		return errors.New("has no Access")
	}
	for _, access := range c.Access {
		if access != Read && access != Change && access != Backup {
			return fmt.Errorf("has the Access %q, which is not read, change or backup", access)
		}
	}
	return nil
}
