package trial

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// eachFile visits the regular files under dir, if there is one, with the bytes
// allocated to each: stores make sparse files far larger than their contents.
func eachFile(dir string, visit func(path string, allocated int64) error) error {
	if dir == "" {
		return nil
	}
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			err = visit(path, info.Sys().(*syscall.Stat_t).Blocks*512)
		}
		if errors.Is(err, fs.ErrNotExist) { // a compaction removed it
			return nil
		}
		return err
	})
}

// readFiles brings a store into the page cache, which a system may have emptied
// since the store was loaded.
func readFiles(dir string) error {
	return eachFile(dir, func(path string, allocated int64) error {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(io.Discard, io.LimitReader(file, allocated))
		return err
	})
}
