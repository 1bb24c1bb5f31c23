package bench

import (
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

var results = workload.JSON()

// TestMain runs each workload once, at its stated size, unless -benchtime says otherwise.
func TestMain(m *testing.M) {
	_ = flag.Set("test.benchtime", "1x") // exists once testing.Init has run, which it has
	os.Exit(m.Run())
}

func openEngine(b *testing.B, opts idemkv.Options) workload.Engine {
	b.Helper()
	return openEngineAt(b, b.TempDir(), opts)
}

func openEngineAt(b *testing.B, dir string, opts idemkv.Options) workload.Engine {
	b.Helper()
	eng, err := idemkv.Open(dir, opts)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, eng.Close()) })
	return workload.Engine{Engine: eng}
}
