package idemkv

import "github.com/idemkv/idemkv/internal/logdb"

// When compaction acts. These rules trade disk against copying; no record's safety rests on them.

const (
	// stretchOverhead is what a sealed stretch counts as dead on top of its
	// entries. It keeps short stretches from piling up behind a long-lived one.
	stretchOverhead = 64 << 10
	// smallLog is the size below which dead bytes are no reason to act, and below
	// which Pebble's spare WAL files would outweigh the log.
	smallLog = 1 << 20
)

// shouldSeal reports whether the active stretch should end early, as it must in a
// store too quiet to fill it.
func (c *compaction) shouldSeal() bool {
	stretches := c.shard.log.Stretches()
	active := stretches[len(stretches)-1]
	expired := active.FirstDeadline <= c.now
	switch {
	case c.thorough:
		return active.Bytes > 0
	case !expired && active.Bytes < smallLog:
		return false
	}
	live := c.shard.log.ActiveLive(c.now)
	if expired && live < active.Live && (c.lowSpace || c.atRecordLimit()) {
		return true
	}
	// Replaced entries alone are a reason only if sealing lets them be dropped.
	return 2*live <= active.Bytes && (expired && live < active.Live || len(stretches) == 1 && 8*live <= active.Bytes)
}

func logBytes(stretches []logdb.Usage) (bytes int64) {
	for _, u := range stretches {
		bytes += u.Bytes
	}
	return bytes
}

// worthDropping returns how many of the oldest stretches to drop: those that are
// next to dead together, and as many more as keep the log under half dead. Both
// rules free at least as much as they copy, in the long run. Short of disk, an
// eighth dead is enough.
func worthDropping(stretches []logdb.Usage, now int64, lowSpace bool) (count int) {
	sealed := stretches[:len(stretches)-1]
	var bytes, live int64
	for i, u := range sealed {
		bytes, live = bytes+u.Bytes, live+u.Live
		// Survivors that are about to expire anyway are not worth a copy.
		staying := u.Due-now > (now-u.Time)/8
		if 8*live <= bytes && (u.Live == 0 || 8*u.Live <= u.Bytes && staying) {
			count = i + 1
		}
	}

	active := stretches[len(sealed)]
	live += active.Live
	// Of the active stretch only the live bytes count, since no drop frees the rest.
	dead := bytes + active.Live - live + int64(len(sealed))*stretchOverhead
	tolerated := live + stretchOverhead
	if lowSpace {
		tolerated = live/7 + stretchOverhead
	}
	for i, u := range sealed {
		if dead <= tolerated && len(sealed)-i < logdb.MaxStretches/2 {
			return max(count, i)
		}
		dead -= u.Bytes - u.Live + stretchOverhead
	}
	return len(sealed)
}
