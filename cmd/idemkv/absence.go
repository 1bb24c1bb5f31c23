package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/admin"
)

// Support reads an empty answer as "not charged". This file says what one proves.

// explain adds to the "not found" of a verb that names one record.
func (r *recordArguments) explain(a *app, err error) error {
	problem, ok := errors.AsType[*admin.Problem](err)
	if !ok || problem.Horizon == nil {
		return err
	}
	if a.JSON {
		if err := admin.Encode(os.Stdout, problem); err != nil {
			return err
		}
	}
	return notFound(admin.Query{Backlog: admin.Backlog{Scope: r.Scope}, Key: r.Key}, *problem.Horizon)
}

// notFound lists each way in which q can miss a request that did take effect.
func notFound(q admin.Query, horizon idemkv.Horizon) error {
	lines := spellingHints(q)
	add := func(applies bool, line string) {
		if applies {
			lines = append(lines, line)
		}
	}
	add(q.RequestID != "", "A retry that was replayed or refused has no record of its own, so the customer may have paid. Search for the first request's ID: "+
		"it is in a replay's "+idemhttp.HeaderOriginalRequestID+" header, and in the observer's event as original_request_id.")
	add(q.Reference != "", "A record has a reference only if the service gave it one.")
	add(q.Scope != "" && q.Key != "", "Only that scope was searched; `idemkv find --key KEY` searches all.")
	add(q.State != 0, "Records that are not "+idemkv.State(q.State).String()+" were left out.")
	add(!q.Since.IsZero(), "Records first claimed before "+formatTime(q.Since)+" were left out, even if they were retried later.")
	add(!q.Until.IsZero(), "Records first claimed at or after "+formatTime(q.Until)+" were left out.")
	return fmt.Errorf("%w\n%s", idemkv.ErrNotFound, strings.Join(append(lines, describeHorizon(horizon)), "\n"))
}

// qualifyBacklog returns what a list of unresolved records leaves out, if anything.
func qualifyBacklog(scope admin.Name, s admin.Summary) (lines []string) {
	if s.Count == 0 && scope != "" {
		lines = append(lines, fmt.Sprintf("No record of the scope %s is indeterminate. Indeterminate in other scopes: %d.", cell(scope), s.OtherScopes))
		lines = append(lines, spellingHints(admin.Query{Backlog: admin.Backlog{Scope: scope}})...)
	}
	if s.InFlight > 0 {
		lines = append(lines, fmt.Sprintf("Attempts in flight, which are not listed: %d. Any whose process has died will be indeterminate by %s; look again then.",
			s.InFlight, formatTime(s.LeasesUntil)))
	}
	return lines
}

// spellingHints points at what may have gone wrong in copying q's names. It does
// not correct them, because any bytes can be a name, and it repeats none of them.
func spellingHints(q admin.Query) (lines []string) {
	named := false
	for _, given := range []struct {
		what string
		name admin.Name
	}{{"scope", q.Scope}, {"key", q.Key}, {"reference", q.Reference}, {"request ID", q.RequestID}} {
		named = named || given.name != ""
		if odd := oddity(string(given.name)); odd != "" {
			lines = append(lines, fmt.Sprintf("The %s that you gave %s.", given.what, odd))
		}
	}
	if named {
		lines = append(lines, "Names match whole and exactly, and case counts.")
	}
	return lines
}

// oddity describes the first character of name that looks like an accident, or returns "".
func oddity(name string) string {
	const surroundings = " '\"`<>[](){},.;:#" // what a selection picks up from the text around a name
	first, _ := utf8.DecodeRuneInString(name)
	last, _ := utf8.DecodeLastRuneInString(name)
	switch {
	case first == '"':
		return "begins with a double quote (to pass back a name that a table shows in quotes, add --quoted)"
	case strings.ContainsRune(surroundings, first):
		return "begins with " + describeRune(first)
	case strings.ContainsRune(surroundings, last):
		return "ends with " + describeRune(last)
	}
	for _, r := range name {
		if r > unicode.MaxASCII || unicode.IsControl(r) {
			return "has " + describeRune(r) + ", which is not printable ASCII"
		}
	}
	return ""
}

func describeRune(r rune) string {
	if r == ' ' {
		return "a space"
	}
	return fmt.Sprintf("the character %#U", r)
}

func describeHorizon(h idemkv.Horizon) string {
	lines := []string{
		"The store sees back to " + formatTime(h.Since) + ". An earlier record may have expired.",
		"A later one is gone if it was released or voided, had a shorter retention, or was lost in a restore or a failover.",
		"The store knows nothing of requests without a key, or of those that another store guarded.",
	}
	for _, gap := range h.Gaps {
		lines = append(lines, describeGap(gap))
	}
	return strings.Join(lines, "\n")
}

func describeGap(gap idemkv.Gap) string {
	return fmt.Sprintf("The store was restored: keys first used from %s to %s are forgotten, and a retry with one would run again.",
		formatTime(gap.From), formatTime(gap.To))
}
