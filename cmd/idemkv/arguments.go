package main

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/crypt"
)

// This file reads what the user gave: the command line, and the files and secrets that it names.

// parse reads the command line. It refuses typing mistakes that kong would accept
// with another meaning, and its errors repeat no key and no password.
func parse(parser *kong.Kong, args []string) (*kong.Context, error) {
	for _, arg := range args {
		if arg == "--" {
			break
		}
		// kong would read -reference=order-981 as -r with the value "eference=order-981".
		if len(arg) > 2 && arg[0] == '-' && arg[1] != '-' {
			return nil, errors.New("a long flag takes two dashes, and a short one a space before its value; " +
				"for a name that begins with a dash, write --flag=NAME, or put -- before the arguments")
		}
	}
	command, err := parser.Parse(verbFirst(args, parser.Model.Children))
	failed, _ := errors.AsType[*kong.ParseError](err)
	switch {
	case err == nil:
		return command, checkRepeats(command)
	case failed != nil && failed.Context.Selected() != nil && strings.HasPrefix(err.Error(), "unexpected argument"):
		return nil, fmt.Errorf("%s has an argument too many; a store goes after --store, a filter after its flag, and a value with spaces in quotes",
			failed.Context.Selected().Name)
	case slices.ContainsFunc(args, passwordForm.MatchString):
		return nil, errors.New("the command line is wrong, and holds a password; a URL with a password goes in IDEMKV_STORE")
	}
	return nil, err
}

// checkRepeats refuses a second value for a flag that holds one. kong would drop the first.
func checkRepeats(command *kong.Context) error {
	seen := make(map[*kong.Flag]bool)
	for _, step := range command.Path {
		if flag := step.Flag; flag != nil && !flag.IsBool() && !flag.IsCumulative() {
			if seen[flag] {
				return fmt.Errorf("--%s is given twice, and takes one value", flag.Name)
			}
			seen[flag] = true
		}
	}
	return nil
}

// verbFirst lets a verb's flags stand before it, as in "idemkv --store DIR stats".
// It leaves the line alone if more than one word could be the verb.
func verbFirst(args []string, verbs []*kong.Node) []string {
	isVerb := func(arg string) bool {
		return slices.ContainsFunc(verbs, func(verb *kong.Node) bool { return verb.Name == arg })
	}
	i := slices.IndexFunc(args, isVerb)
	if i <= 0 || !strings.HasPrefix(args[0], "-") || slices.ContainsFunc(args[i+1:], isVerb) {
		return args
	}
	return slices.Concat(args[i:i+1], args[:i], args[i+1:])
}

// decodeArgument replaces kong's decoder of strings, which goes through JSON and
// so alters bytes that are not UTF-8.
func decodeArgument(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("string")
	if err != nil {
		return err
	}
	if target.SetString(fmt.Sprint(token.Value)); target.Len() == 0 {
		return errors.New("is empty") // as from a shell variable that is not set
	}
	return nil
}

// quoting lets a name be typed whatever its bytes. It needs a flag, since
// a key can really begin with a quote.
type quoting struct {
	Quoted bool `help:"Read names in double quotes as the tables print them, such as \"a\\x00b\"."`
}

func (q quoting) unquote(names ...*admin.Name) error {
	for _, name := range names {
		if !q.Quoted || !strings.HasPrefix(string(*name), `"`) {
			continue
		}
		text, err := strconv.Unquote(string(*name))
		if err != nil || text == "" {
			return usage("with --quoted, a name that begins with a double quote must be a whole Go string, and not empty")
		}
		*name = admin.Name(text)
	}
	return nil
}

// recordArguments name one record.
type recordArguments struct {
	Scope admin.Name `arg:"" help:"The principal, such as a merchant."`
	Key   admin.Name `arg:"" help:"The idempotency key. Put -- before the arguments if it begins with a dash."`
	quoting
}

func (r *recordArguments) AfterApply() error { return r.unquote(&r.Scope, &r.Key) }

func (r *recordArguments) identity() admin.Identity {
	return admin.Identity{Scope: r.Scope, Key: r.Key}
}

// A moment is a time on the command line.
type moment struct{ at time.Time }

// startedAt is what ages count back from, so that equal ages are equal times.
var startedAt = time.Now()

var errMoment = errors.New("must be a time such as 2026-03-01T12:00:00+01:00 or 2026-03-01, or an age such as 90m, 12h or 7d")

// UnmarshalText takes an age, or a time with its year first. Other orders are ambiguous.
func (m *moment) UnmarshalText(raw []byte) error {
	text := strings.TrimSpace(string(raw))
	if age, ok := parseAge(text); ok {
		m.at = startedAt.Add(-age)
		return nil
	}
	var ok bool
	if m.at, ok = admin.ParseTime(text); ok {
		return nil
	}
	if m.at, ok = admin.ParseTime(text + "Z"); !ok {
		return errMoment
	}
	note(fmt.Sprintf("%s has no time zone, and is read as %s.", text, formatTime(m.at)))
	return nil
}

func parseAge(text string) (time.Duration, bool) {
	if number, ok := strings.CutSuffix(text, "d"); ok {
		days, err := strconv.ParseUint(number, 10, 16)
		return time.Duration(days) * 24 * time.Hour, err == nil
	}
	age, err := time.ParseDuration(text)
	return age, err == nil && age >= 0
}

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
