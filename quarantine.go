package idemkv

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// Damage is confined in two steps. Whoever meets it calls quarantine, which pins a stand-in
// over each unreadable entry. That takes no write, so it also works in a read-only store.
// Compaction then drops the segment. It copies the stand-ins as it does any pinned entry,
// which makes them durable, and leaves a log without damage.
//
// A stand-in is an indeterminate record with Quarantined set. The segment's summary gives
// it the lost entry's hash and expiry. The claim that the lost entry replaced gives it a
// name, if that can be read. Otherwise its name is made up, and it stands for any key
// with its hash that has no entry of its own.

// quarantine pins a stand-in over each current entry of a segment that cannot be read.
// Calls for one shard take turns. If needless is not nil, and returns true when this call's
// turn comes, quarantine does nothing.
func (e *Engine) quarantine(sh *shard, segment uint64, needless func() bool) error {
	sh.quarantining.Lock()
	defer sh.quarantining.Unlock()
	if needless != nil && needless() {
		return nil
	}
	losses, err := sh.log.Losses(segment)
	added := 0
	for _, loss := range losses {
		done, wasPacked := e.stripeOf(loss.Hash).Pin(loss.Hash, loss.Position, e.standIn(loss), func() bool { return sh.holdsPacked(loss.Item) })
		switch {
		case wasPacked:
			e.held.records.Add(1)
			added++
		case done:
			added++
		case !loss.Pinned && loss.Expired(sh.log.Latest()) && sh.isPacked(loss.Position):
			sh.log.Disown(loss.Position) // a lookup would have to read the entry to see that it is outlived
		}
	}
	if added > 0 {
		e.opts.Logger.Error("idemkv: quarantined the records that cannot be read", "dir", sh.path, "segment", segment, "records", added)
	}
	return err
}

// quarantineEntry is quarantine for a caller whose read of pos got ErrDamaged. It returns
// nil if the index now has a stand-in for the entry, or no longer has the entry.
func (e *Engine) quarantineEntry(r route, pos logdb.Position, damage error) error {
	confined := func() bool {
		return r.stripe.IsPinned(pos) || !r.stripe.Contains(r.hash, pos) && !r.shard.isPacked(pos)
	}
	err := e.quarantine(r.shard, r.shard.log.SegmentOf(pos), confined)
	if confined() {
		return nil
	}
	return errors.Join(damage, err)
}

// standIn returns the entry that takes the place of a lost one. Apart from its fence, it is the
// same in each process, so an AttemptID that one run of the idemkv command shows is valid in the next.
func (e *Engine) standIn(loss logdb.Loss) []byte {
	var s Stored
	if loss.Former == nil || decodeEntry(loss.Former, &s) != nil {
		s = Stored{Lease: DefaultLease, Retention: e.desc.Retention}
		s.Scope, s.Key, s.Attempt, s.CreatedAt = QuarantineScope, fmt.Sprintf("%010x-%010x", loss.Hash, loss.Position), 1, timeOf(loss.Time)
	}
	// The fingerprint may be that of an earlier use of the key, which was released in the lost frames.
	s.State, s.Quarantined, s.Fence, s.Checkpoint, s.Steps, s.Fingerprint = StateIndeterminate, true, NewFence(), nil, "", Fingerprint{}
	s.UpdatedAt, s.ExpiresAt = timeOf(loss.Time), time.Time{}
	if loss.Deadline != 0 && !loss.Pinned {
		s.UpdatedAt, s.ExpiresAt = timeOf(min(loss.Time, loss.Deadline-1)), timeOf(loss.Deadline)
	}
	// The quiet period runs from here. An attempt that was open may have had a lease left.
	if s.LeaseUntil = s.UpdatedAt; loss.Pinned {
		s.LeaseUntil = s.UpdatedAt.Add(s.Lease)
	}
	return encodeEntry(&s, new([]byte)).Head
}

// madeUpKeyBytes is the length of a stand-in's made-up key: a hash, a hyphen and a position.
const madeUpKeyBytes = 10 + 1 + 10

// hashOfMadeUpKey returns the hash of the entry that a stand-in with this key is for.
func hashOfMadeUpKey(key string) (hash uint64, ok bool) {
	digits, _, found := strings.Cut(key, "-")
	hash, err := strconv.ParseUint(digits, 16, index.HashBits)
	return hash, found && len(key) == madeUpKeyBytes && err == nil
}

// adoptNameless is confirm for a key without an entry of its own. It returns a stand-in
// with a made-up name and the key's hash, under the key's name, or nil if there is none.
func (e *Engine) adoptNameless(op *operation, candidates []index.Candidate, scope, key string, into *Stored) (found *Stored) {
	for _, c := range candidates {
		var s Stored
		if !isQuarantined(c.Pinned) || decodeEntry(c.Pinned, &s) != nil ||
			s.Scope != QuarantineScope || scope == QuarantineScope || e.hashOf(s.Scope, s.Key) != op.hash {
			continue
		}
		// Of several, the one that lasts longest decides.
		if found == nil || s.ExpiresAt.IsZero() || !found.ExpiresAt.IsZero() && s.ExpiresAt.After(found.ExpiresAt) {
			s.Scope, s.Key = scope, key
			s.Unshare()
			*into, found = s, into
			op.old, op.oldEntry = logdb.Ref{Position: c.Position, Size: len(c.Pinned)}, c.Pinned
		}
	}
	return found
}

// quarantineSuspects is quarantine for every segment in which a read has met damage.
func (e *Engine) quarantineSuspects() (err error) {
	for i := range e.shards {
		for _, s := range e.shards[i].log.Suspects() {
			if logdb.IsLost(s.Err) {
				err = errors.Join(err, e.quarantine(&e.shards[i], s.Segment, nil))
			}
		}
	}
	return err
}

// errQuarantined returns what Health and Verify say of quarantined records, or nil if there are none.
func (e *Engine) errQuarantined() error {
	if n := e.held.quarantined.Load(); n > 0 {
		return fmt.Errorf("idemkv: %d of the records are %w", n, ErrQuarantined)
	}
	return nil
}

// ioErrorPatience is how long after an I/O error or a missing file a second one on the same segment counts as damage.
const ioErrorPatience = time.Minute

// confine quarantines the unreadable records of each damaged segment, and drops the segment.
// First it reads again those that had an I/O error, which may have passed.
func (c *compaction) confine() (err error) {
	log := c.shard.log
	for _, s := range log.Suspects() {
		if logdb.IsLost(s.Err) || time.Since(s.Since) < c.opts.tuning.ioErrorPatience {
			continue
		}
		// A write that works shows that the device is there, and so that the fault is in the segment.
		if err := log.Mark(c.now); err != nil {
			return err
		}
		err = errors.Join(err, log.Retry(s.Segment))
	}
	for _, s := range log.Suspects() {
		if logdb.IsLost(s.Err) {
			err = errors.Join(err, c.evacuate(s.Segment))
		}
	}
	return err
}
