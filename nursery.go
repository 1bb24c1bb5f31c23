package idemkv

import (
	"sync/atomic"
	"time"
)

// A nursery looks after attempts for their first moments, with one timer for all.
// Most end long before their first renewal, and a timer each is a third of what Do
// adds to a claim.
type nursery struct {
	slots   [256]atomic.Pointer[Attempt]
	watched atomic.Bool // empty will run
}

const nurseryTime = 20 * time.Millisecond

func (n *nursery) slotOf(a *Attempt) *atomic.Pointer[Attempt] {
	return &n.slots[a.claim.Token.fence[0]]
}

// admit reports whether the nursery will schedule the renewal, due in that time, of
// an attempt that has not left by then. A nil nursery admits nobody.
func (n *nursery) admit(a *Attempt, due time.Duration) bool {
	if n == nil || due < 10*nurseryTime || !n.slotOf(a).CompareAndSwap(nil, a) {
		return false
	}
	if !n.watched.Load() && n.watched.CompareAndSwap(false, true) {
		time.AfterFunc(nurseryTime, n.empty)
	}
	return true
}

func (n *nursery) leave(a *Attempt) { n.slotOf(a).CompareAndSwap(a, nil) }

func (n *nursery) empty() {
	n.watched.Store(false) // first, so that whoever is admitted behind the loop starts a timer
	for i := range n.slots {
		if a := n.slots[i].Swap(nil); a != nil {
			a.scheduleRenewal()
		}
	}
}
