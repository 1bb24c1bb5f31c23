package bench

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// evictFiles takes the files under dir out of the page cache.
func evictFiles(b *testing.B, dir string) {
	require.NoError(b, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		file, err := os.Open(path)
		if err != nil {
			return nil //nolint:nilerr // files come and go
		}
		defer file.Close()
		return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
	}))
}
