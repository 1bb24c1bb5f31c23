package index

import (
	"cmp"
	"slices"
	"sort"
	"sync"
)

// A Stripe is one lock's share of the index. T is a decoded entry, for its cache.
//
// A writer reserves a hash, writes to the log, and calls Commit once the write
// is durable. So the stripe shows only what is on disk, a reserved hash does
// not change under its holder, and the mutex is never held across I/O. Keys
// whose hashes collide share a reservation and take turns.
//
// Old settled entries are packed: they leave the table for files (see package pack), and
// the stripe keeps only filters of their hashes.
//
// No other lock is taken while the mutex is held, except by the functions that callers pass in.
type Stripe[T any] struct {
	// CountPinned, unless nil, is told of each entry that is pinned (+1) or unpinned (-1).
	// It runs under the mutex.
	CountPinned func(entry []byte, delta int64)

	mu       sync.Mutex
	table    table
	filters  []Filter // of the entries that are packed, and so not in the table
	blind    bool     // there are packed entries that filters do not cover
	reserved []reservation
	pinned   []pinned // by position, so those that come and go are at the end
	recent   cache[T]
	loading  [][]slot
}

type reservation struct {
	hash  uint64
	ended signal
}

type pinned struct {
	position uint64
	entry    []byte
	replaced signal
}

// A signal is a channel that is made only if someone waits.
type signal chan struct{}

func (s *signal) wait() <-chan struct{} {
	if *s == nil {
		*s = make(signal)
	}
	return *s
}

func (s signal) fire() {
	if s != nil {
		close(s)
	}
}

// A Candidate is an entry whose hash may be the one asked for.
type Candidate struct {
	Position uint64
	Pinned   []byte // the entry, if it is kept in memory; read-only
}

// Intent says when Lookup also reserves the hash.
type Intent uint8

// The intents.
const (
	Read Intent = iota
	ReserveIfAbsent
	Reserve
)

// Found is the answer to a Lookup.
type Found struct {
	Candidates []Candidate
	// MaybePacked is set if there may be further candidates among the packed entries.
	MaybePacked bool
	Reserved    bool
}

// Lookup appends the candidates for hash to buf, and reserves it if intent says
// so. If someone else holds the hash it does neither, and returns a channel
// that is closed when they are done.
func (s *Stripe[T]) Lookup(hash uint64, intent Intent, buf []Candidate) (found Found, busy <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.reservationLocked(hash); i >= 0 {
		return found, s.reserved[i].ended.wait()
	}
	// With the intent Reserve, the key is nearly always in the table, and each filter costs a cache miss.
	found.MaybePacked = s.blind || len(s.filters) > 0 && (intent == Reserve || s.filtersMatchLocked(hash))
	run := s.table.run(tagOf(hash))
	if found.Reserved = intent == Reserve || intent == ReserveIfAbsent && len(run) == 0 && !found.MaybePacked; found.Reserved {
		s.reserved = append(s.reserved, reservation{hash: hash})
		// So that readers of the cache wait too. It can hold an entry that has left the packs.
		s.recent.forget(hash)
	}
	for _, slot := range run {
		buf = append(buf, Candidate{slot.position(), s.pinnedEntryLocked(slot.position())})
	}
	found.Candidates = buf
	return found, nil
}

// filtersMatchLocked tests every filter without a branch, so that their cache misses overlap.
func (s *Stripe[T]) filtersMatchLocked(hash uint64) bool {
	var hits uint64
	for _, f := range s.filters {
		hits |= f.test(Local(hash))
	}
	return hits != 0
}

// SetFilters says that filters cover all the stripe's packed entries. None of them may be empty.
func (s *Stripe[T]) SetFilters(filters []Filter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.filters, s.blind = filters, false
}

// DropFilters has every lookup answer MaybePacked until SetFilters. The filters are no longer read.
func (s *Stripe[T]) DropFilters() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.filters, s.blind = nil, true
}

// Unload takes the entries out of the table that are now packed and not pinned, and returns their number.
func (s *Stripe[T]) Unload(packed func(pos uint64) bool) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.table.removeFunc(func(pos uint64) bool { return packed(pos) && s.pinnedEntryLocked(pos) == nil })
}

// Insert adds an entry to the table, for a key that has no other and is not in use.
func (s *Stripe[T]) Insert(hash, pos uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.table.insert(slotOf(hash, pos))
}

func (s *Stripe[T]) reservationLocked(hash uint64) int {
	for i := range s.reserved {
		if s.reserved[i].hash == hash {
			return i
		}
	}
	return -1
}

// Release ends a reservation and changes nothing.
func (s *Stripe[T]) Release(hash uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.releaseLocked(hash)
}

// Wake has those who wait for a reservation look again, without ending it.
func (s *Stripe[T]) Wake(hash uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.reserved[s.reservationLocked(hash)]
	r.ended.fire()
	r.ended = nil
}

func (s *Stripe[T]) releaseLocked(hash uint64) {
	i := s.reservationLocked(hash)
	s.reserved[i].ended.fire()
	s.reserved = slices.Delete(s.reserved, i, i+1)
}

// A Change puts the entry at To in the place of the one at From. Either
// position can be zero, for none.
type Change struct {
	From, To uint64
	Pinned   []byte // the new entry, to keep it in memory until it is replaced
}

// Commit applies a durable change and ends the reservation. It reports whether From
// was packed, and so not in the table.
func (s *Stripe[T]) Commit(hash uint64, c Change) (wasPacked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasPacked = s.applyLocked(hash, c)
	s.releaseLocked(hash)
	return wasPacked
}

// sparePins is the room that a list of pinned entries keeps, so that ordinary traffic does not resize it.
const sparePins = 8

func (s *Stripe[T]) applyLocked(hash uint64, c Change) (wasPacked bool) {
	from, to := slotOf(hash, c.From), slotOf(hash, c.To)
	wasPacked = c.From != 0 && !s.table.contains(from)
	switch leaves := c.From != 0 && !wasPacked; {
	case leaves && c.To != 0:
		s.table.replace(from, to)
	case leaves:
		s.table.remove(from)
	case c.To != 0:
		s.table.insert(to)
	}
	if i, ok := s.searchPinnedLocked(c.From); ok {
		s.pinned[i].replaced.fire()
		s.countLocked(s.pinned[i].entry, -1)
		if s.pinned = slices.Delete(s.pinned, i, i+1); cap(s.pinned) > 4*len(s.pinned)+sparePins {
			s.pinned = slices.Clone(s.pinned) // gives back the memory of a flood
		}
	}
	if c.Pinned != nil {
		s.pinLocked(c.To, c.Pinned)
	}
	return wasPacked
}

func (s *Stripe[T]) pinLocked(pos uint64, entry []byte) {
	i, _ := s.searchPinnedLocked(pos)
	s.pinned = slices.Insert(s.pinned, i, pinned{position: pos, entry: entry})
	s.countLocked(entry, +1)
}

func (s *Stripe[T]) searchPinnedLocked(pos uint64) (i int, found bool) {
	return sort.Find(len(s.pinned), func(i int) int { return cmp.Compare(pos, s.pinned[i].position) })
}

// pinnedEntryLocked returns the entry at pos, or nil if that is not pinned.
func (s *Stripe[T]) pinnedEntryLocked(pos uint64) []byte {
	if i, ok := s.searchPinnedLocked(pos); ok {
		return s.pinned[i].entry
	}
	return nil
}

func (s *Stripe[T]) countLocked(entry []byte, delta int64) {
	if s.CountPinned != nil {
		s.CountPinned(entry, delta)
	}
}

// Pin makes entry stand for the one at pos from now on. It does nothing if that is pinned
// already, or is neither in the table nor packed. It calls packed, which may be nil, under the mutex.
func (s *Stripe[T]) Pin(hash, pos uint64, entry []byte, packed func() bool) (done, wasPacked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasPacked = !s.table.contains(slotOf(hash, pos))
	if s.pinnedEntryLocked(pos) != nil || wasPacked && (packed == nil || !packed()) {
		return false, false
	}
	if wasPacked {
		s.table.insert(slotOf(hash, pos))
	}
	s.recent.forget(hash)
	s.pinLocked(pos, entry)
	return true, wasPacked
}

// Contains reports whether the entry at pos is in the table.
func (s *Stripe[T]) Contains(hash, pos uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.table.contains(slotOf(hash, pos))
}

// IsPinned reports whether the entry at pos is kept in memory.
func (s *Stripe[T]) IsPinned(pos uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pinnedEntryLocked(pos) != nil
}

// Presence is what Probe found.
type Presence uint8

// The answers of Probe.
const (
	Absent Presence = iota
	Present
	Evicted
	Unsure // the hash is reserved: its holder may be about to add or replace the entry
)

// Probe tells whether the entry at pos is in the index. With evict it takes the
// entry out if it can.
func (s *Stripe[T]) Probe(hash, pos uint64, evict bool) Presence {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.reservationLocked(hash) >= 0:
		return Unsure
	case evict:
		s.recent.forget(hash) // which can hold a packed entry too
	}
	switch {
	case !s.table.contains(slotOf(hash, pos)):
		return Absent
	case evict:
		s.applyLocked(hash, Change{From: pos})
		return Evicted
	}
	return Present
}

// Watch returns a channel that is closed when the pinned entry at pos is
// replaced, or nil if that has happened.
func (s *Stripe[T]) Watch(pos uint64) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i, ok := s.searchPinnedLocked(pos); ok {
		return s.pinned[i].replaced.wait()
	}
	return nil
}

// AppendPinned appends the stripe's pinned entries to buf.
func (s *Stripe[T]) AppendPinned(buf [][]byte) [][]byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pinned {
		buf = append(buf, p.entry)
	}
	return buf
}

// TableBytes returns the memory that the stripe's table takes.
func (s *Stripe[T]) TableBytes() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return 8 * cap(s.table.slots)
}

// Reserved returns how many hashes are reserved.
func (s *Stripe[T]) Reserved() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.reserved)
}
