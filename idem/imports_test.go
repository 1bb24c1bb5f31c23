package idem_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// linked returns the packages outside the standard library that a package of this module needs.
func linked(t *testing.T, pkg string) []string {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", "../"+pkg).Output()
	require.NoError(t, err)
	return strings.Fields(string(out))
}

func TestImportsPointOneWay(t *testing.T) {
	assert.Equal(t, []string{"github.com/idemkv/idemkv/idem"}, linked(t, "idem"))
	for _, pkg := range []string{"driver", "memstore", "pgstore", "idemhttp", "idemadmin", "idemprom", "storetest"} {
		assert.NotContains(t, strings.Join(linked(t, pkg), " "), "cockroachdb", pkg)
	}
}
