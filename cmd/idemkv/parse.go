package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// parse reads the command line. It refuses the slips that kong would take for
// another question, and its errors repeat no key and no password.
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
