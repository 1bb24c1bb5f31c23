// Package index maps hashes to log positions, in lock stripes. It never sees a
// key: hashes collide, so a lookup yields candidates for the caller to confirm.
package index

import "slices"

// A hash has HashBits bits. The top ones choose the stripe, and the next
// tagBits are kept in the table.
const (
	HashBits     = 40
	stripeBits   = 10
	tagBits      = 26
	PositionBits = 64 - tagBits

	// Stripes is the number of stripes in an index.
	Stripes = 1 << stripeBits
)

// StripeOf returns the number of the stripe that holds hash.
func StripeOf(hash uint64) int { return int(hash>>(HashBits-stripeBits)) % Stripes }

func tagOf(hash uint64) uint64 {
	return hash >> (HashBits - stripeBits - tagBits) & (1<<tagBits - 1)
}

// A slot has a tag in its high bits, and a position in its low ones. Positions are never zero, and a zero slot is empty.
type slot uint64

func slotOf(hash, pos uint64) slot { return slot(tagOf(hash)<<PositionBits | pos) }
func (s slot) tag() uint64         { return uint64(s) >> PositionBits }
func (s slot) position() uint64    { return uint64(s) & (1<<PositionBits - 1) }

// Loads in percent. Between them a key costs 9.4 to 16 bytes.
const (
	maxLoad     = 85
	resizedLoad = 65
	minLoad     = 52
)

// A table is a sorted array with empty slots. A tag, scaled to the table's size, gives its
// home. Each slot lies at or after its home, with no empty slot in between. The order
// makes a miss as quick as a hit, and a resize one sequential pass. Slots spill past
// the last home instead of wrapping around.
type table struct {
	slots []slot
	homes int
	count int
}

func (t *table) home(tag uint64) int { return int(tag * uint64(t.homes) >> tagBits) }

// seek returns where s is, or where it belongs.
func (t *table) seek(s slot) int {
	i := t.home(s.tag())
	for i < len(t.slots) && t.slots[i] != 0 && t.slots[i] < s {
		i++
	}
	return i
}

func (t *table) contains(s slot) bool {
	i := t.seek(s)
	return i < len(t.slots) && t.slots[i] == s
}

// run returns the slots that carry tag. It aliases the table.
func (t *table) run(tag uint64) []slot {
	from := t.seek(slot(tag << PositionBits))
	to := from
	for to < len(t.slots) && t.slots[to] != 0 && t.slots[to].tag() == tag {
		to++
	}
	return t.slots[from:to]
}

func (t *table) insert(s slot) {
	if (t.count+1)*100 > t.homes*maxLoad {
		t.resize(t.count + 1)
	}
	t.count++
	for i := t.seek(s); s != 0; i++ {
		t.reach(i)
		t.slots[i], s = s, t.slots[i]
	}
}

// replace swaps a slot that is in the table for one with the same tag.
func (t *table) replace(old, s slot) {
	run := t.run(s.tag())
	run[slices.Index(run, old)] = s
	if len(run) > 1 {
		slices.Sort(run)
	}
}

// remove takes out a slot that is in the table.
func (t *table) remove(s slot) {
	i := t.seek(s)
	for ; i+1 < len(t.slots) && t.slots[i+1] != 0 && t.home(t.slots[i+1].tag()) <= i; i++ {
		t.slots[i] = t.slots[i+1]
	}
	t.slots[i] = 0
	t.count--
	if t.count*100 < t.homes*minLoad && t.homes > smallTable {
		t.resize(t.count)
	}
}

// removeFunc takes out the slots whose positions match, and returns their number.
func (t *table) removeFunc(match func(pos uint64) bool) (removed int) {
	for i, s := range t.slots {
		if s != 0 && match(s.position()) {
			t.slots[i] = 0
			removed++
		}
	}
	if t.count -= removed; removed > 0 {
		t.resize(t.count) // which also closes the gaps
	}
	return removed
}

// smallTable is the size below which a table does not shrink, so that keys that
// come and go in an almost empty stripe allocate nothing.
const smallTable = 8

// resize makes room for count slots at resizedLoad.
func (t *table) resize(count int) {
	old := t.slots
	t.homes = max(count*100/resizedLoad+1, smallTable)
	t.slots = make([]slot, t.homes, t.homes+min(t.homes/8, 64))
	next := 0
	for _, s := range old {
		if s != 0 {
			next = max(next, t.home(s.tag()))
			t.reach(next)
			t.slots[next] = s
			next++
		}
	}
}

// reach makes i, which is at most one past the end, a valid index. It does not
// leave growth to append, which would add a quarter to the table for one slot.
func (t *table) reach(i int) {
	if i < len(t.slots) {
		return
	}
	if i == cap(t.slots) {
		t.slots = append(make([]slot, 0, i+i/64+4), t.slots...)
	}
	t.slots = append(t.slots, 0)
}

// Loading fills a stripe that is not yet shared. Inserting in log order would
// miss the processor's cache on every key, so slots are first gathered by
// stripe, and each table is then built in one go.

const loadChunk = 256

// Load notes an entry for FinishLoad.
func (s *Stripe[T]) Load(hash, pos uint64) {
	last := len(s.loading) - 1
	if last < 0 || len(s.loading[last]) == loadChunk {
		s.loading = append(s.loading, make([]slot, 0, loadChunk))
		last++
	}
	s.loading[last] = append(s.loading[last], slotOf(hash, pos))
}

// FinishLoad builds the table by a counting sort on homes, and returns the number
// of entries in it.
func (s *Stripe[T]) FinishLoad() int {
	if len(s.loading) == 0 {
		return 0
	}
	t, last := &s.table, len(s.loading)-1
	t.count = last*loadChunk + len(s.loading[last])
	t.resize(t.count)

	next := make([]int32, t.homes) // first how many slots each home has, then where its next one goes
	for _, chunk := range s.loading {
		for _, slot := range chunk {
			next[t.home(slot.tag())]++
		}
	}
	var end int32
	for home, count := range next {
		next[home] = max(end, int32(home))
		end = next[home] + count
	}
	for len(t.slots) < int(end) {
		t.reach(len(t.slots))
	}
	for _, chunk := range s.loading {
		for _, slot := range chunk {
			home := t.home(slot.tag())
			i := int(next[home])
			next[home]++
			// Only a slot of the same home can be greater.
			for ; i > 0 && t.slots[i-1] > slot; i-- {
				t.slots[i] = t.slots[i-1]
			}
			t.slots[i] = slot
		}
	}
	s.loading = nil
	return t.count
}
