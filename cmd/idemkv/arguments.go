package main

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/idemkv/idemkv/internal/admin"
)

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
