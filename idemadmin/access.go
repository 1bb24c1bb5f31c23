package idemadmin

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// Access is what a request needs. None implies another.
type Access string

// The kinds of access.
const (
	// Read is for get, find, unresolved and stats, which show no result or checkpoint.
	Read Access = "read"
	// Change is for resolve, erase and compact.
	Change Access = "change"
	// Backup is for backup, which holds every key, checkpoint and result.
	Backup Access = "backup"
)

// An Authorizer decides on a request before its body is read. It allows it by
// returning the name of the person or job behind it, which is put before each
// reason that the observer gets. An error or an empty name refuses it. The error
// goes to Options.Logger, and not to the caller.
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
	grants := make([]grant, len(credentials))
	seen := make(map[[sha256.Size]byte]bool)
	for i, c := range credentials {
		g, err := grantOf(c)
		if err == nil && seen[g.digest] {
			err = errors.New("has the Token of an earlier one")
		}
		if err != nil {
			return nil, fmt.Errorf("%w: credential %d (%q) %w", idem.ErrInvalid, i+1, c.Actor, err)
		}
		grants[i], seen[g.digest] = g, true
	}
	return func(r *http.Request, need Access) (string, error) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") {
			return "", errors.New("no bearer token")
		}
		digest := sha256.Sum256([]byte(strings.TrimSpace(token)))
		for _, g := range grants {
			if subtle.ConstantTimeCompare(digest[:], g.digest[:]) != 1 {
				continue
			}
			if !g.access[need] {
				return "", fmt.Errorf("%s has no %s access", g.actor, need)
			}
			return g.actor, nil
		}
		return "", errors.New("unknown bearer token")
	}, nil
}

// A grant holds its token's digest, so that comparing takes the same time for any length.
type grant struct {
	actor  string
	digest [sha256.Size]byte
	access map[Access]bool
}

func grantOf(c Credential) (grant, error) {
	token := strings.TrimSpace(c.Token)
	g := grant{c.Actor, sha256.Sum256([]byte(token)), make(map[Access]bool)}
	switch {
	case c.Actor == "":
		return g, errors.New("has no Actor")
	case len(token) < minTokenBytes:
		return g, fmt.Errorf("has a Token of %d characters, and needs %d or more", len(token), minTokenBytes)
	case len(c.Access) == 0:
		return g, errors.New("has no Access")
	}
	for _, access := range c.Access {
		if access != Read && access != Change && access != Backup {
			return g, fmt.Errorf("has the Access %q, which is not read, change or backup", access)
		}
		g.access[access] = true
	}
	return g, nil
}
