package pack

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/wire"
)

// A Stripe is the part of the index in memory that a Set keeps supplied with filters.
type Stripe interface {
	SetFilters([]index.Filter)
	DropFilters()
}

// A Set is the packs of one shard, oldest first. Find and Load are safe for concurrent
// use. The other methods are for one goroutine at a time.
//
// Heads are read when their stripe first needs them, so opening a set takes no longer for more keys.
type Set struct {
	fsys    vfs.FS
	dir     string
	id      uint64
	keys    *crypt.Keyring
	stripes map[int]Stripe

	// Lock order: mu, then one of loading, then a Stripe's own.
	mu      sync.RWMutex // held for reading around each use of a pack's file or memory
	packs   []*Pack
	closed  bool
	loading [index.Stripes]struct {
		sync.Mutex
		done bool // the stripe has the filters of all packs
	}
}

// The catalog names the packs. It is replaced atomically, and only after they are durable.
const (
	catalogName   = "CATALOG"
	catalogHeader = "idemkv index 3\n"
)

// NewSet returns an empty set for a directory, which need not exist. Id ties it to one log.
func NewSet(fsys vfs.FS, dir string, id uint64, keys *crypt.Keyring, stripes map[int]Stripe) *Set {
	return &Set{fsys: fsys, dir: dir, id: id, keys: keys, stripes: stripes}
}

func (s *Set) path(name string) string { return s.fsys.PathJoin(s.dir, name) }

func (s *Set) newPack(id uint64, span Span) *Pack {
	return &Pack{Span: span, path: s.path(fmt.Sprintf("%016x.pack", id)), codec: codec{file: id, keys: s.keys}}
}

// Open opens the stored packs, and returns the note that was saved with them. That is nil if
// there are none. After an error the set is empty.
func (s *Set) Open() (note []byte, err error) {
	text, err := disk.ReadFile(s.fsys, s.path(catalogName), math.MaxInt32)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	text, known := bytes.CutPrefix(text, []byte(catalogHeader))
	if text, err = (&codec{file: s.id, keys: s.keys}).decode(0, text); err != nil || !known {
		return nil, fmt.Errorf("%s: %w", s.path(catalogName), errChecksum)
	}
	r := wire.NewReader(text)
	var packs []*Pack
	for range r.Count() {
		p := s.newPack(r.Uint64(), Span{r.Uvarint(), r.Uvarint(), r.Uvarint()})
		for i := range p.parts {
			p.parts[i].count = int(min(r.Uvarint(), 1<<index.LocalBits))
		}
		if err = p.open(s.fsys); err != nil {
			break
		}
		packs = append(packs, p)
	}
	s.swap(packs, nil)
	if err != nil {
		s.Clear()
		return nil, err
	}
	return r.Rest(), nil
}

// Packs returns the packs.
func (s *Set) Packs() []*Pack {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.packs
}

// Size returns what the packs take of memory and of the disk.
func (s *Set) Size() (memory, files int64) {
	for _, p := range s.Packs() {
		memory, files = memory+int64(p.heads), files+p.size
	}
	return memory, files
}

// Replace makes packs the set's, durably and with a note, and deletes the former ones that
// are not among them. After an error the set is as it was.
func (s *Set) Replace(packs []*Pack, note []byte) error {
	text := binary.AppendUvarint(nil, uint64(len(packs)))
	for _, p := range packs {
		text = binary.LittleEndian.AppendUint64(text, p.codec.file)
		for _, n := range []uint64{p.First, p.Last, p.Count} {
			text = binary.AppendUvarint(text, n)
		}
		for i := range p.parts {
			text = binary.AppendUvarint(text, uint64(p.parts[i].count))
		}
	}
	text = (&codec{file: s.id, keys: s.keys}).encode([]byte(catalogHeader), 0, append(text, note...))
	next := s.path(catalogName + ".next")
	if err := errors.Join(disk.WriteFile(s.fsys, next, text), disk.SyncDir(s.fsys, s.fsys.PathDir(s.dir))); err != nil {
		return err
	}
	if err := disk.Rename(s.fsys, next, s.path(catalogName)); err != nil {
		return err
	}
	s.swap(packs, s.Discard)
	return nil
}

// swap passes retire the packs that leave the set, once nothing reads them. Their memory is thus
// freed before that of their successors is filled, and a merge needs no second copy of the filters.
func (s *Set) swap(packs []*Pack, retire func(*Pack)) {
	s.mu.Lock()
	former := s.packs
	s.packs = packs
	for i, stripe := range s.stripes {
		if s.loading[i].done = len(packs) == 0 && !s.closed; s.loading[i].done {
			stripe.SetFilters(nil)
		} else {
			stripe.DropFilters()
		}
	}
	s.mu.Unlock()
	for _, p := range former {
		if !slices.Contains(packs, p) {
			retire(p)
		}
	}
}

// Clear empties the set, and leaves its files.
func (s *Set) Clear() { s.swap(nil, (*Pack).close) }

// ErrClosed is the error of a lookup after Close.
var ErrClosed = errors.New("index is closed")

// Close frees the set. Lookups then fail, since an empty set would call every key new.
func (s *Set) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.Clear()
}

// Tidy deletes the files that the set does not use.
func (s *Set) Tidy(keepCatalog bool) error {
	names, err := s.fsys.List(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, name := range names {
		used := slices.ContainsFunc(s.Packs(), func(p *Pack) bool { return p.path == s.path(name) })
		if !used && (name != catalogName || !keepCatalog) {
			err = errors.Join(err, s.remove(s.path(name)))
		}
	}
	if err != nil || len(names) == 0 {
		return err
	}
	return disk.SyncDir(s.fsys, s.dir)
}

func (s *Set) remove(path string) error {
	if err := s.fsys.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Load reads the heads that no lookup has needed yet.
func (s *Set) Load(ctx context.Context) (err error) {
	for stripe := range s.stripes {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		s.mu.RLock()
		err = cmp.Or(s.loadLocked(stripe), err)
		s.mu.RUnlock()
	}
	return err
}

// loadLocked needs mu for reading.
func (s *Set) loadLocked(stripe int) error {
	state := &s.loading[stripe]
	state.Lock()
	defer state.Unlock()
	if s.closed {
		return ErrClosed
	} else if state.done {
		return nil
	}
	var filters []index.Filter
	for _, p := range s.packs {
		pt := &p.parts[stripe]
		if pt.count == 0 {
			continue
		}
		if !pt.loaded {
			if err := p.readHead(pt, func(head []byte) { copy(pt.head, head) }); err != nil {
				return err
			}
		}
		pt.loaded, filters = true, append(filters, pt.filter())
	}
	s.stripes[stripe].SetFilters(filters)
	state.done = true
	return nil
}

// scratch is the memory of one Find.
type scratch struct {
	entries []Entry
	buf     []byte
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Find passes visit each packed position for a hash, and the first segment of its pack.
func (s *Set) Find(hash uint64, visit func(pos, firstSegment uint64)) (err error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	stripe, local := index.StripeOf(hash), index.Local(hash)
	if err := s.loadLocked(stripe); err != nil {
		return err
	}
	work := scratches.Get().(*scratch)
	defer scratches.Put(work)
	for _, p := range s.packs {
		pt := &p.parts[stripe]
		first, end := pt.pagesFor(local)
		if work.entries, err = p.readPages(work.entries[:0], pt, first, end, &work.buf); err != nil {
			return err
		}
		for _, e := range work.entries {
			if e.Local == local {
				visit(e.Position, p.First)
			}
		}
	}
	return nil
}

// Verify reads every block of every pack.
func (s *Set) Verify(ctx context.Context) (err error) {
	var work scratch
	for stripe := 0; stripe < index.Stripes && err == nil; stripe++ {
		s.mu.RLock()
		for _, p := range s.packs {
			if pt := &p.parts[stripe]; pt.count > 0 && err == nil {
				work.entries, err = p.readPages(work.entries[:0], pt, 0, pt.pages(), &work.buf)
				err = errors.Join(err, p.readHead(pt, func([]byte) {}), ctx.Err())
			}
		}
		s.mu.RUnlock()
	}
	return err
}
