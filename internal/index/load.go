package index

// Loading fills a stripe that is not yet shared. Inserting in log order would
// miss the processor's cache on every key, so slots are first gathered by
// stripe, and each table is then built in one go.

const loadChunk = 256

// Load notes an entry for FinishLoad.
func (s *Stripe) Load(hash, pos uint64) {
	last := len(s.loading) - 1
	if last < 0 || len(s.loading[last]) == loadChunk {
		s.loading = append(s.loading, make([]slot, 0, loadChunk))
		last++
	}
	s.loading[last] = append(s.loading[last], slotOf(hash, pos))
}

// LoadPinned keeps the bytes of an entry that was given to Load.
func (s *Stripe) LoadPinned(pos uint64, entry []byte) { s.pinLocked(pos, entry) }

// FinishLoad builds the table and returns the number of entries in it.
func (s *Stripe) FinishLoad() int {
	if len(s.loading) == 0 {
		return 0
	}
	last := len(s.loading) - 1
	s.table.resize(last*loadChunk + len(s.loading[last]))
	for _, chunk := range s.loading {
		for _, slot := range chunk {
			s.table.insert(slot)
		}
	}
	s.loading = nil
	return s.table.count
}
