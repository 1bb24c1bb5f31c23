package main

import (
	"os"
	"regexp"
	"strings"

	"github.com/idemkv/idemkv/internal/admin"
)

var (
	// keywordForm is PostgreSQL's other connection string, as in "host=db user=support".
	keywordForm = regexp.MustCompile(`(^|\s)(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=`)
	// passwordForm is user:password@host, alone or after a scheme, or a password keyword.
	passwordForm = regexp.MustCompile(`(?is)(^[^/\\:=]{2,}:/?[^/]|://[^/]*:).*@|(password|pwd)\s*=`)
	// hostForm is host:/path or host:8080. One letter before the colon is a Windows drive.
	hostForm = regexp.MustCompile(`^[\w.@-]{2,}:(/|\d{4,5}(/|$))`)
)

// checkPath refuses what was hardly meant as a path, before it is created or
// repeated in an error. A path that exists is taken as it is.
func checkPath(what, path string) error {
	_, err := os.Lstat(path)
	missing := err != nil
	switch {
	case strings.Contains(path, "://"),
		missing && (keywordForm.MatchString(path) || passwordForm.MatchString(path) || hostForm.MatchString(path)):
		return usage("%s must be a path on this machine, and looks like a URL or a connection string", what)
	case missing && (admin.Printable(path) != path || strings.IndexAny(path, "~'“‘") == 0):
		return usage("%s is a dash, or has quotes, outer spaces, invisible characters or a ~ that the shell did not expand", what)
	}
	return nil
}
