package logdb

import (
	"cmp"
	"slices"
)

// A gap is a run of stretches that were dropped while an older one stayed. The log
// states each gap, or a restart would take it for damage.
//
// The statement is a marker: an empty entry that replaces a position with slot zero,
// which no entry has. Its stretch is the gap's first, and its frame the gap's length.
type gap struct{ first, length uint64 }

// maxMarkedGap is what one marker can state.
const maxMarkedGap = 1<<frameBits - 1

func isMarker(pos Position) bool { return slotOf(pos) == 0 }

func gapOf(marker frameID) gap { return gap{marker.stretch(), uint64(marker.index())} }

func (g gap) appendMarkers(dst []Position) []Position {
	for done := uint64(0); done < g.length; done += maxMarkedGap {
		dst = append(dst, frameOf(g.first+done, int(min(g.length-done, maxMarkedGap))).position(0))
	}
	return dst
}

// searchLocked returns where a stretch is, or would be, among the sealed ones.
func (l *Log) searchLocked(stretch uint64) (i int, found bool) {
	return slices.BinarySearchFunc(l.sealed, stretch, func(u Usage, stretch uint64) int { return cmp.Compare(u.Stretch, stretch) })
}

// followerLocked returns the stretch that comes after the i-th sealed one.
func (l *Log) followerLocked(i int) uint64 {
	if i+1 < len(l.sealed) {
		return l.sealed[i+1].Stretch
	}
	return l.active.usage.Stretch
}

// gapAfterLocked returns the gap behind the i-th sealed stretch. It may be empty.
func (l *Log) gapAfterLocked(i int) gap {
	first := l.sealed[i].Stretch + 1
	return gap{first, l.followerLocked(i) - first}
}

// bequest returns what must be stated again before a stretch leaves from the middle
// of the log: that it replaced entries of stretches that stay, and the gaps that it
// marked. Its own marker comes last, so that no prefix of these loses anything.
func (l *Log) bequest(stretch uint64, ends []Position) (restated []Position) {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	marked := map[int]bool{}
	for _, pos := range ends {
		target := locate(pos, l.floor.Load()).stretch()
		switch i, stays := l.searchLocked(target); {
		case target >= stretch: // it lies below the floor
		case stays:
			restated = append(restated, pos)
		case isMarker(pos) && !marked[i]:
			// All of the gap as it is now, so that the markers of neighbours merge.
			restated, marked[i] = l.gapAfterLocked(i-1).appendMarkers(restated), true
		}
	}
	return gap{stretch, 1}.appendMarkers(restated)
}
