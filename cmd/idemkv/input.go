package main

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/crypt"
)

var (
	// keywordForm is PostgreSQL's other connection string, as in "host=db user=support".
	keywordForm = regexp.MustCompile(`(^|\s)(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=`)
	// passwordForm is user:password@host, alone or after a scheme, or a password keyword.
	passwordForm = regexp.MustCompile(`(?is)(^[^/\\:=]{2,}:/?[^/]|://[^/]*:).*@|(password|pwd)\s*=`)
	// hostForm is host:/path or host:8080. One letter before the colon is a Windows drive.
	hostForm = regexp.MustCompile(`^[\w.@-]{2,}:(/|\d{4,5}(/|$))`)
)

// checkPath refuses text that was probably not meant as a path, before it is created
// or repeated in an error. A path that exists is taken as it is.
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

// openInput takes "-" for standard input. Its errors say what the file is for, and
// leave out the path: people paste a secret where the name of its file belongs.
func openInput(what, path string) (*os.File, error) {
	if path == "-" {
		return os.Stdin, nil
	}
	if err := checkPath(what, path); err != nil {
		return nil, err
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, usage("cannot open %s: %w", what, errors.Unwrap(err))
	}
	return f, nil
}

func readInput(what, path string, limit int64) ([]byte, error) {
	f, err := openInput(what, path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err != nil {
		return nil, usage("%w", err)
	}
	if int64(len(data)) > limit {
		return nil, usage("%s is over the limit of %d bytes", path, limit)
	}
	return data, nil
}

// decodeText follows a byte order mark, as Windows tools write one, and leaves other data alone.
func decodeText(data []byte) (string, error) {
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(data))
	return text, err
}

const maxSecretBytes = 64 << 10

// readSecret reads the file if there is one, and else the environment variable. source
// names the one that it read, or is empty. Errors may show source, but never data.
func readSecret(flag, path, variable string) (source string, data []byte, err error) {
	if path != "" {
		data, err = readInput(flag, path, maxSecretBytes)
		return path, data, err
	}
	if value, ok := os.LookupEnv(variable); ok {
		return variable, []byte(value), nil
	}
	return "", nil, nil
}

// readToken returns "" if no token was given.
func readToken(path string) (string, error) {
	source, data, err := readSecret("--token-file", path, "IDEMKV_TOKEN")
	if source == "" || err != nil {
		return "", err
	}
	text, err := decodeText(data)
	text = strings.TrimSpace(text)
	if err != nil || text == "" || strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", usage("%s must hold a token and nothing else: one word of ASCII", source)
	}
	return text, nil
}

// readEncryptionKey returns nil if no key was given. It tells raw bytes, hex and
// base64 apart by their lengths.
func readEncryptionKey(flag, path, variable string) ([]byte, error) {
	source, data, err := readSecret(flag, path, variable)
	if source == "" || err != nil {
		return nil, err
	}
	if len(data) == crypt.KeySize {
		return data, nil
	}
	text, err := decodeText(data)
	if line := strings.TrimRight(text, "\r\n"); err == nil && len(line) == crypt.KeySize {
		return []byte(line), nil
	}
	text = strings.TrimRight(strings.Join(strings.Fields(text), ""), "=") // xxd and base64 wrap their lines
	for _, decode := range []func(string) ([]byte, error){hex.DecodeString, base64.RawStdEncoding.DecodeString, base64.RawURLEncoding.DecodeString} {
		if key, err := decode(text); err == nil && len(key) == crypt.KeySize {
			return key, nil
		}
	}
	return nil, usage("%s must hold an encryption key and nothing else: 32 raw bytes, 64 hex digits or 44 characters of base64", source)
}

func (a *app) encryptionKey() ([]byte, error) {
	return readEncryptionKey("--encryption-key-file", a.EncryptionKeyFile, "IDEMKV_ENCRYPTION_KEY")
}
