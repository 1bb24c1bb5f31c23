// Package faultfs is a file system for tests and benchmarks that asks a hook
// before each operation. Unlike Pebble's errorfs it also covers reused WAL files.
package faultfs

import (
	"io"
	"os"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// An Op is a kind of file operation.
type Op string

// The operations.
const (
	Create    Op = "create"
	Open      Op = "open"
	OpenDir   Op = "opendir"
	Reuse     Op = "reuse"
	Rename    Op = "rename"
	Remove    Op = "remove"
	Mkdir     Op = "mkdir"
	Lock      Op = "lock"
	List      Op = "list"
	Stat      Op = "stat"
	DiskUsage Op = "diskusage"
	Read      Op = "read"
	Write     Op = "write"
	Sync      Op = "sync"
	SyncRange Op = "syncrange"
	Close     Op = "close"
)

// A Hook may block, and fails the operation by returning an error. It calls do
// to let the operation take place.
type Hook func(op Op, name string, do func() error) error

// FS passes every operation through Hook.
type FS struct {
	vfs.FS
	Hook Hook
}

// Before returns a Hook that runs the operation unless check returns an error.
func Before(check func(op Op, name string) error) Hook {
	return func(op Op, name string, do func() error) error {
		if err := check(op, name); err != nil {
			return err
		}
		return do()
	}
}

func call[T any](hook Hook, op Op, name string, do func() (T, error)) (result T, err error) {
	err = hook(op, name, func() (err error) {
		result, err = do()
		return err
	})
	return result, err
}

func (fs *FS) open(op Op, name string, do func() (vfs.File, error)) (vfs.File, error) {
	f, err := call(fs.Hook, op, name, do)
	if err != nil {
		return nil, err
	}
	return &file{f, fs.Hook, name}, nil
}

// Create implements vfs.FS.
func (fs *FS) Create(name string, c vfs.DiskWriteCategory) (vfs.File, error) {
	return fs.open(Create, name, func() (vfs.File, error) { return fs.FS.Create(name, c) })
}

// Open implements vfs.FS.
func (fs *FS) Open(name string, opts ...vfs.OpenOption) (vfs.File, error) {
	return fs.open(Open, name, func() (vfs.File, error) { return fs.FS.Open(name, opts...) })
}

// OpenReadWrite implements vfs.FS.
func (fs *FS) OpenReadWrite(name string, c vfs.DiskWriteCategory, opts ...vfs.OpenOption) (vfs.File, error) {
	return fs.open(Open, name, func() (vfs.File, error) { return fs.FS.OpenReadWrite(name, c, opts...) })
}

// OpenDir implements vfs.FS.
func (fs *FS) OpenDir(name string) (vfs.File, error) {
	return fs.open(OpenDir, name, func() (vfs.File, error) { return fs.FS.OpenDir(name) })
}

// ReuseForWrite implements vfs.FS.
func (fs *FS) ReuseForWrite(oldname, newname string, c vfs.DiskWriteCategory) (vfs.File, error) {
	return fs.open(Reuse, newname, func() (vfs.File, error) { return fs.FS.ReuseForWrite(oldname, newname, c) })
}

// Rename implements vfs.FS.
func (fs *FS) Rename(oldname, newname string) error {
	return fs.Hook(Rename, newname, func() error { return fs.FS.Rename(oldname, newname) })
}

// Remove implements vfs.FS.
func (fs *FS) Remove(name string) error {
	return fs.Hook(Remove, name, func() error { return fs.FS.Remove(name) })
}

// MkdirAll implements vfs.FS.
func (fs *FS) MkdirAll(dir string, perm os.FileMode) error {
	return fs.Hook(Mkdir, dir, func() error { return fs.FS.MkdirAll(dir, perm) })
}

// Lock implements vfs.FS.
func (fs *FS) Lock(name string) (io.Closer, error) {
	return call(fs.Hook, Lock, name, func() (io.Closer, error) { return fs.FS.Lock(name) })
}

// List implements vfs.FS.
func (fs *FS) List(dir string) ([]string, error) {
	return call(fs.Hook, List, dir, func() ([]string, error) { return fs.FS.List(dir) })
}

// Stat implements vfs.FS.
func (fs *FS) Stat(name string) (vfs.FileInfo, error) {
	return call(fs.Hook, Stat, name, func() (vfs.FileInfo, error) { return fs.FS.Stat(name) })
}

// GetDiskUsage implements vfs.FS.
func (fs *FS) GetDiskUsage(path string) (vfs.DiskUsage, error) {
	return call(fs.Hook, DiskUsage, path, func() (vfs.DiskUsage, error) { return fs.FS.GetDiskUsage(path) })
}

type file struct {
	vfs.File
	hook Hook
	name string
}

func (f *file) Read(p []byte) (int, error) {
	return call(f.hook, Read, f.name, func() (int, error) { return f.File.Read(p) })
}

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	return call(f.hook, Read, f.name, func() (int, error) { return f.File.ReadAt(p, offset) })
}

func (f *file) Write(p []byte) (int, error) {
	return call(f.hook, Write, f.name, func() (int, error) { return f.File.Write(p) })
}

func (f *file) WriteAt(p []byte, offset int64) (int, error) {
	return call(f.hook, Write, f.name, func() (int, error) { return f.File.WriteAt(p, offset) })
}

func (f *file) Stat() (vfs.FileInfo, error) { return call(f.hook, Stat, f.name, f.File.Stat) }
func (f *file) Sync() error                 { return f.hook(Sync, f.name, f.File.Sync) }
func (f *file) SyncData() error             { return f.hook(Sync, f.name, f.File.SyncData) }

func (f *file) SyncTo(length int64) (bool, error) {
	return call(f.hook, SyncRange, f.name, func() (bool, error) { return f.File.SyncTo(length) })
}

// Close closes the file whatever the hook says, as close(2) does.
func (f *file) Close() error {
	err := f.File.Close()
	return f.hook(Close, f.name, func() error { return err })
}
