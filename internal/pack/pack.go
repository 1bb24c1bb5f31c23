// Package pack keeps the old part of a shard's index in files, at little over two bytes of
// memory a key.
//
// A pack is an immutable file of the hashes and positions of the settled entries in a run of
// segments. For each stripe it has a head, which is a filter and the first hash of each
// page, and then the pages. Heads are kept in memory, so a new key reads nothing, and an old one a page.
//
// Packs are derived from the log, and never say that an entry is still current. Every block has a
// checksum, and one that cannot be read is an error until its pack is rebuilt, never an absent key.
package pack

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/index"
)

// An Entry is an entry of the log within one stripe.
type Entry struct {
	Position uint64
	Local    uint32 // see index.Local
}

const (
	entrySize   = 4 + 5
	pageEntries = 128
	fenceSize   = 4
)

// A Span is the segments from First to Last, of which Count were in the log when they were packed.
type Span struct{ First, Last, Count uint64 }

// A Pack is an open file of packed entries.
type Pack struct {
	Span
	Entries int64

	path    string
	codec   codec
	file    vfs.File
	size    int64
	parts   [index.Stripes]part
	heads   int // the size of the memory for them
	free    func()
	damaged atomic.Bool
}

// A part is one stripe's share of a pack.
type part struct {
	count  int
	offset int64
	head   []byte
	loaded bool // head has been read; guarded by the Set's lock for the stripe
}

func (p *part) pages() int    { return (p.count + pageEntries - 1) / pageEntries }
func (p *part) headSize() int { return index.FilterSize(p.count) + p.pages()*fenceSize }

func (p *part) filter() index.Filter { return p.head[:index.FilterSize(p.count)] }

func (p *part) fence(page int) uint32 {
	return binary.LittleEndian.Uint32(p.head[index.FilterSize(p.count)+page*fenceSize:])
}

// pageOffset returns where a page begins. Given p.pages(), it returns where the part ends.
func (p *Pack) pageOffset(pt *part, page int) int64 {
	if pt.count == 0 {
		return pt.offset
	}
	return pt.offset + int64(pt.headSize()+(page+1)*p.codec.overhead()+min(page*pageEntries, pt.count)*entrySize)
}

// Damaged reports whether a read of the pack has failed.
func (p *Pack) Damaged() bool { return p.damaged.Load() }

// cacheLine aligns each head, and so the blocks of its filter.
const cacheLine = 64

// open opens the file of a pack whose parts have their counts.
func (p *Pack) open(fsys vfs.FS) (err error) {
	p.size, p.Entries = 0, 0
	starts := make([]int, len(p.parts))
	for i := range p.parts {
		pt := &p.parts[i]
		pt.offset, starts[i] = p.size, p.heads
		p.size, p.Entries = p.pageOffset(pt, pt.pages()), p.Entries+int64(pt.count)
		p.heads += (pt.headSize() + cacheLine - 1) &^ (cacheLine - 1)
	}
	if p.file, err = fsys.Open(p.path, vfs.RandomReadsOption); err != nil {
		return err
	}
	info, err := p.file.Stat()
	if err == nil && info.Size() != p.size {
		err = fmt.Errorf("%s has %d bytes, and should have %d", p.path, info.Size(), p.size)
	}
	var memory []byte
	if err == nil {
		memory, p.free, err = allocate(p.heads)
	}
	if err != nil {
		return errors.Join(err, p.file.Close())
	}
	for i := range p.parts {
		p.parts[i].head = memory[starts[i]:][:p.parts[i].headSize()]
	}
	return nil
}

func (p *Pack) close() {
	p.free()
	_ = p.file.Close() // it was only read
}

// read fills buf from the file, and passes visit the data of each block in it. Size tells the next one's length.
func (p *Pack) read(buf []byte, offset int64, size int, visit func(data []byte)) error {
	_, err := p.file.ReadAt(buf, offset)
	for ; err == nil && len(buf) > 0; offset += int64(size) {
		var data []byte
		size = min(size, len(buf))
		if data, err = p.codec.decode(offset, buf[:size]); err == nil {
			visit(data)
		}
		buf = buf[size:]
	}
	if err != nil {
		p.damaged.Store(true)
		return fmt.Errorf("%w: %s: %w", ErrUnreadable, p.path, err)
	}
	return nil
}

// ErrUnreadable is the error of a lookup that needs a damaged part of a pack.
var ErrUnreadable = errors.New("a file of the index cannot be read; a store that is open for writing rebuilds it")

func (p *Pack) readHead(pt *part, visit func([]byte)) error {
	size := pt.headSize() + p.codec.overhead()
	return p.read(make([]byte, size), pt.offset, size, visit)
}

// readPages appends the entries of the pages from first up to end to dst. It reads into *buf, which it may grow.
func (p *Pack) readPages(dst []Entry, pt *part, first, end int, buf *[]byte) ([]Entry, error) {
	offset := p.pageOffset(pt, first)
	size := int(p.pageOffset(pt, end) - offset)
	if size == 0 {
		return dst, nil
	}
	*buf = slices.Grow((*buf)[:0], size)[:size]
	err := p.read(*buf, offset, pageEntries*entrySize+p.codec.overhead(), func(page []byte) {
		for ; len(page) >= entrySize; page = page[entrySize:] {
			dst = append(dst, Entry{binary.LittleEndian.Uint64(page[1:]) >> 24, binary.LittleEndian.Uint32(page)})
		}
	})
	return dst, err
}

// pagesFor returns the pages of a loaded part that can hold a hash.
func (p *part) pagesFor(local uint32) (first, end int) {
	if !p.filter().MayHold(local) {
		return 0, 0
	}
	end = sort.Search(p.pages(), func(page int) bool { return p.fence(page) > local })
	// Equal hashes can begin on the page before the first one that starts with them.
	for first = max(end-1, 0); first > 0 && p.fence(first) == local; {
		first--
	}
	return first, end
}

// write makes a pack's file, durably. Next returns the entries of each stripe in turn, sorted by hash.
func (p *Pack) write(fsys vfs.FS, next func(stripe int) ([]Entry, error)) (err error) {
	file, err := fsys.Create(p.path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	// Syncing as it goes keeps the last sync from holding up those of the WAL.
	file = vfs.NewSyncingFile(file, vfs.SyncingFileOptions{BytesPerSync: 1 << 20})
	defer func() { err = errors.Join(err, file.Close()) }()
	out := bufio.NewWriterSize(file, 256<<10)
	var data, block []byte
	var offset int64
	put := func() {
		block = p.codec.encode(block[:0], offset, data)
		_, _ = out.Write(block) // Flush reports an error
		offset += int64(len(block))
	}
	for stripe := range p.parts {
		entries, err := next(stripe)
		if err != nil {
			return err
		}
		if p.parts[stripe].count = len(entries); len(entries) == 0 {
			continue
		}
		data = append(data[:0], make([]byte, index.FilterSize(len(entries)))...)
		for _, e := range entries {
			index.Filter(data).Add(e.Local)
		}
		for page := range slices.Chunk(entries, pageEntries) {
			data = binary.LittleEndian.AppendUint32(data, page[0].Local)
		}
		put()
		for page := range slices.Chunk(entries, pageEntries) {
			data = data[:0]
			for _, e := range page {
				data = append(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(data, e.Local), uint32(e.Position)), byte(e.Position>>32))
			}
			put()
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	return file.Sync()
}
