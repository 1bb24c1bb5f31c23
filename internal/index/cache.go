package index

import "sync/atomic"

// Limits of one stripe's cache: 32,768 entries and 32 MiB over all stripes.
const (
	cacheWays      = 32
	cacheBytes     = 32 << 10
	maxCachedEntry = 16 << 10
)

// A cache holds the entries of a stripe that were last read from the log, decoded,
// first in, first out. Writers hold the stripe's mutex; readers hold nothing, so
// that replays of one key do not contend. A reader may pair a tag with the entry
// that displaced its own, which is no worse than a hash collision.
type cache[T any] struct {
	bytes   int
	next    int
	tags    [cacheWays]atomic.Uint32
	entries [cacheWays]atomic.Pointer[T]
	sizes   [cacheWays]uint16
	missed  [2 * cacheWays]atomic.Uint32 // tags that were lately read from the log
}

// way returns where hash is cached, or -1. Zero is the tag of an empty way.
func (c *cache[T]) way(hash uint64) int {
	for i := range c.tags {
		if c.tags[i].Load() == cacheTag(hash) {
			return i
		}
	}
	return -1
}

func cacheTag(hash uint64) uint32 { return uint32(hash) | 1<<31 }

func (c *cache[T]) get(hash uint64) *T {
	if i := c.way(hash); i >= 0 {
		return c.entries[i].Load()
	}
	return nil
}

func (c *cache[T]) put(hash uint64, entry *T, size int) {
	i := c.next
	c.next = (i + 1) % cacheWays
	c.bytes += size - int(c.sizes[i])
	c.sizes[i] = uint16(size)
	c.entries[i].Store(entry)
	c.tags[i].Store(cacheTag(hash))
	for oldest := c.next; c.bytes > cacheBytes; oldest = (oldest + 1) % cacheWays {
		c.clear(oldest)
	}
}

// forget drops every entry under hash; colliding keys can each have one.
func (c *cache[T]) forget(hash uint64) {
	if c.bytes == 0 {
		return
	}
	for i := c.way(hash); i >= 0; i = c.way(hash) {
		c.clear(i)
	}
}

func (c *cache[T]) clear(i int) {
	c.tags[i].Store(0)
	c.entries[i].Store(nil)
	c.bytes -= int(c.sizes[i])
	c.sizes[i] = 0
}

// Recent returns a cached, read-only entry whose hash may be this one, or nil.
// It takes no lock. The entry of a reserved hash is never in the cache.
func (s *Stripe[T]) Recent(hash uint64) *T { return s.recent.get(hash) }

// WorthRemembering is for a reader who has missed the cache. Most keys are replayed
// once if at all, so it answers true only on a second recent miss. It takes no lock.
func (s *Stripe[T]) WorthRemembering(hash uint64) bool {
	missed := &s.recent.missed
	return missed[tagOf(hash)%uint64(len(missed))].Swap(cacheTag(hash)) == cacheTag(hash)
}

// Remember caches the entry at pos, if that is still in the table or packed, and reports whether
// it has. The entry must then never change. It calls packed, which may be nil, under the mutex.
func (s *Stripe[T]) Remember(hash, pos uint64, entry *T, size int, packed func() bool) bool {
	if size > maxCachedEntry {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.reservationLocked(hash) >= 0 || !s.table.contains(slotOf(hash, pos)) && (packed == nil || !packed()) {
		return false
	}
	s.recent.forget(hash)
	s.recent.put(hash, entry, size)
	return true
}
