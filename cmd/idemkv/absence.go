package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// explain adds to "not found" what that proves.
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
	return notFound(*problem.Horizon, r.Scope, r.Key)
}

func notFound(horizon idemkv.Horizon, names ...admin.Name) error {
	explanation := describeHorizon(horizon)
	if slices.ContainsFunc(names, func(n admin.Name) bool { return admin.Printable(n) != string(n) }) {
		explanation += "\nNames match exactly, and one that you gave has quotes, outer spaces or invisible characters (see --quoted)"
	}
	return fmt.Errorf("%w\n%s", idemkv.ErrNotFound, explanation)
}

func describeHorizon(h idemkv.Horizon) string {
	lines := []string{
		"The store sees back to " + formatTime(h.Since) + ". An earlier record may have expired.",
		"A later one is missing only if it was released or voided, had a shorter retention, or was lost in a restore or a failover.",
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
