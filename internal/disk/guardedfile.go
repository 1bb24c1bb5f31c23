package disk

import "github.com/cockroachdb/pebble/v2/vfs"

type guardedFile struct {
	vfs.File
	guard *Guard
}

func (f *guardedFile) Write(p []byte) (int, error) {
	return len(p), f.guard.change(func() error {
		_, err := f.File.Write(p)
		return err
	})
}

func (f *guardedFile) WriteAt(p []byte, offset int64) (int, error) {
	return len(p), f.guard.change(func() error {
		_, err := f.File.WriteAt(p, offset)
		return err
	})
}

// Stat changes nothing, but Pebble calls it on a reused WAL and cannot survive an error there.
func (f *guardedFile) Stat() (vfs.FileInfo, error) {
	info, err := f.File.Stat()
	if err == nil {
		return info, nil
	}
	f.guard.Fail(err)
	empty, err := phantom()
	if err != nil {
		return nil, err
	}
	return empty.Stat()
}

func (f *guardedFile) Sync() error     { return f.guard.change(f.File.Sync) }
func (f *guardedFile) SyncData() error { return f.guard.change(f.File.SyncData) }

func (f *guardedFile) SyncTo(length int64) (fullSync bool, err error) {
	err = f.guard.change(func() (err error) {
		fullSync, err = f.File.SyncTo(length)
		return err
	})
	return fullSync, err
}

// Preallocate does nothing, so that a small store takes little disk. It would
// not spare a sync the metadata write either; walFile does that.
func (f *guardedFile) Preallocate(_, _ int64) error { return nil }

func (f *guardedFile) Close() error {
	f.guard.Fail(f.File.Close())
	return nil
}
