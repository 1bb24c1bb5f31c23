package disk

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

func TestManifestIsDurableBeforeItsMarkerExists(t *testing.T) {
	fs := vfs.NewCrashableMem()
	guard := NewGuard(fs)
	for _, name := range []string{"MANIFEST-000002", "marker.manifest.000002.MANIFEST-000002"} {
		f, err := guard.Create(name, vfs.WriteCategoryUnspecified)
		require.NoError(t, err)
		require.NoError(t, f.Close())
	}
	require.NoError(t, guard.Err())
	_, err := fs.CrashClone(vfs.CrashCloneCfg{}).Stat("MANIFEST-000002")
	require.NoError(t, err)
}
