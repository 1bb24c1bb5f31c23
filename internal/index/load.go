package index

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

// LoadPinned keeps the bytes of an entry that was given to Load.
func (s *Stripe[T]) LoadPinned(pos uint64, entry []byte) { s.pinLocked(pos, entry) }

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
