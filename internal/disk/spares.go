package disk

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
)

// spares are descriptors that a store holds back, so that it can still create its next WAL or
// table when sockets have taken all the others. Otherwise the store would wait for a descriptor,
// and the connections that hold them all would wait for the store.
type spares struct {
	mu    sync.Mutex // a leaf lock
	files []*os.File
	want  int
}

// KeepSpares holds n descriptors back, or as many as the process has left. Zero frees them.
func (g *Guard) KeepSpares(n int) {
	g.spares.mu.Lock()
	g.spares.want = n
	g.spares.mu.Unlock()
	for g.spares.free(n) {
	}
	g.spares.refill()
}

// refill takes back the descriptors that were lent, once their files are closed.
func (s *spares) refill() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.files) < s.want {
		f, err := os.Open(os.DevNull)
		if err != nil {
			return
		}
		s.files = append(s.files, f)
	}
}

// free closes a spare if there are more than keep, and reports whether it has.
func (s *spares) free(keep int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.files) <= keep {
		return false
	}
	_ = s.files[len(s.files)-1].Close() // nothing was written to it
	s.files = s.files[:len(s.files)-1]
	return true
}

// withSpares runs open, and gives it one spare after another while the process has no descriptors.
func withSpares[T any](s *spares, open func() (T, error)) (T, error) {
	for {
		if opened, err := open(); !errors.Is(err, syscall.EMFILE) || !s.free(0) {
			return opened, err
		}
	}
}

// borrow is withSpares for a call that closes what it opens.
func (s *spares) borrow(do func() error) error {
	defer s.refill()
	_, err := withSpares(s, func() (struct{}, error) { return struct{}{}, do() })
	return err
}

// List implements vfs.FS.
func (g *Guard) List(dir string) (names []string, err error) {
	err = g.spares.borrow(func() (err error) {
		names, err = g.FS.List(dir)
		return err
	})
	return names, err
}

// Lock implements vfs.FS.
func (g *Guard) Lock(name string) (io.Closer, error) {
	return withSpares(&g.spares, func() (io.Closer, error) { return g.FS.Lock(name) })
}
