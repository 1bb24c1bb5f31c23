package idemkv

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/wire"
)

// The engine stores a record as an entry of the log; docs/format.md has the layout.
// An empty entry is a tombstone: it frees the key.

// An entry's first byte holds the state and these flags.
const (
	entryStateMask   = 0x07
	entryPackedIDs   = 0x08 // the key and the request IDs are written by wire.AppendID; earlier formats have plain fields
	entryNoResult    = 0x10
	entryKeyOnly     = 0x20 // the fingerprint is left out
	entryRestored    = 0x40 // only in earlier formats; see Stored.PackCheckpoint
	entryQuarantined = 0x80
)

var errMalformedEntry = fmt.Errorf("%w: malformed entry", ErrDamaged)

// encodeEntry does not copy the result's body, which becomes the entry's Body. It builds
// the Head in scratch, so that the copy which may be pinned is no larger than it needs to be.
func encodeEntry(s *Stored, scratch *[]byte) logdb.Entry {
	if s.State == StateFree {
		return logdb.Entry{}
	}
	flags := byte(s.State) | entryPackedIDs
	if s.NoResult {
		flags |= entryNoResult
	}
	if s.Quarantined {
		flags |= entryQuarantined
	}
	if s.Fingerprint == KeyOnly {
		flags |= entryKeyOnly
	}
	b := append((*scratch)[:0], flags)
	b = wire.AppendField(wire.AppendID(wire.AppendField(b, s.Scope), s.Key), s.Operation)
	if flags&entryKeyOnly == 0 {
		b = append(b, s.Fingerprint[:]...)
	}
	b = binary.AppendUvarint(append(b, s.Fence[:]...), uint64(s.Attempt))
	updated := s.UpdatedAt.UnixNano()
	b = binary.AppendVarint(binary.LittleEndian.AppendUint64(b, uint64(updated)), updated-s.CreatedAt.UnixNano())
	for _, d := range [...]time.Duration{after(updated, s.LeaseUntil), after(updated, s.ExpiresAt), s.Lease, s.Retention} {
		b = appendDuration(b, d)
	}
	b = binary.AppendUvarint(b, uint64(len(s.RequestIDs)))
	for _, id := range s.RequestIDs {
		b = wire.AppendID(b, id)
	}
	b = wire.AppendField(wire.AppendField(wire.AppendField(b, s.Reference), s.Result.Type), s.PackCheckpoint())
	*scratch = b
	return logdb.Entry{Head: slices.Clone(b), Body: s.Result.Body}
}

func timeOf(nanos int64) time.Time { return time.Unix(0, nanos) }

// after returns how long after start t is, or zero for the zero time.
func after(start int64, t time.Time) time.Duration {
	if t.IsZero() {
		return 0
	}
	return time.Duration(t.UnixNano() - start)
}

// appendDuration writes whole seconds, the usual case, in one to three bytes. The lowest bit is
// set if the unit is nanoseconds instead.
func appendDuration(b []byte, d time.Duration) []byte {
	if d%time.Second == 0 {
		return binary.AppendUvarint(b, uint64(d/time.Second)<<1)
	}
	return binary.AppendUvarint(b, uint64(d)<<1|1)
}

func readDuration(r *wire.Reader) time.Duration {
	v := r.Uvarint()
	if v&1 == 0 {
		return time.Duration(min(v>>1, math.MaxInt64/uint64(time.Second))) * time.Second
	}
	return time.Duration(v >> 1)
}

// decodeEntry fills s with little copying: most strings, the checkpoint and the body point into data.
// Nothing may write to the bytes of the strings. It reuses the array of s.RequestIDs.
func decodeEntry(data []byte, s *Stored) error {
	r := wire.NewReader(data)
	flags := r.Byte()
	s.State, s.NoResult, s.Quarantined = State(flags&entryStateMask), flags&entryNoResult != 0, flags&entryQuarantined != 0
	s.Scope, s.Key, s.Operation = stringOf(r.Field()), stringOf(readID(&r, flags, nil)), stringOf(r.Field())
	if flags&entryKeyOnly != 0 {
		s.Fingerprint = KeyOnly
	} else {
		copy(s.Fingerprint[:], r.Bytes(uint64(len(s.Fingerprint))))
	}
	copy(s.Fence[:], r.Bytes(uint64(len(s.Fence))))
	s.Attempt = int(r.Uvarint())
	updated := int64(r.Uint64())
	s.UpdatedAt, s.CreatedAt = timeOf(updated), timeOf(updated-r.Varint())
	s.LeaseUntil, s.ExpiresAt = time.Time{}, time.Time{}
	if lease := readDuration(&r); !s.State.Settled() {
		s.LeaseUntil = timeOf(updated + int64(lease))
	}
	if life := readDuration(&r); life != 0 {
		s.ExpiresAt = timeOf(updated + int64(life))
	}
	s.Lease, s.Retention = readDuration(&r), readDuration(&r)
	s.RequestIDs = s.RequestIDs[:0]
	for range r.Count() {
		s.RequestIDs = append(s.RequestIDs, stringOf(readID(&r, flags, nil)))
	}
	s.Reference, s.Result.Type = stringOf(r.Field()), stringOf(r.Field())
	s.UnpackCheckpoint(r.Field())
	s.Restored = s.Restored || flags&entryRestored != 0
	s.Result.Body = nilIfEmpty(r.Rest())
	if r.Bad() || s.State == StateFree || s.State > StateIndeterminate || s.Quarantined && s.State.Settled() {
		return errMalformedEntry
	}
	return nil
}

// decodedSize returns about the memory that an entry takes together with its decoded record.
func decodedSize(entry []byte, s *Stored) int {
	size := len(entry) + int(unsafe.Sizeof(*s)) + len(s.Key) + len(s.Steps)
	for _, id := range s.RequestIDs {
		size += int(unsafe.Sizeof(id)) + len(id)
	}
	return size
}

func stringOf(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

func readID(r *wire.Reader, flags byte, buf []byte) []byte {
	if flags&entryPackedIDs == 0 {
		return r.Field()
	}
	return r.ID(buf)
}

func nilIfEmpty(b []byte) []byte {
	if len(b) == 0 {
		return nil
	}
	return b
}

func stateOfEntry(entry []byte) State {
	if len(entry) == 0 {
		return StateFree
	}
	return State(entry[0] & entryStateMask)
}

func isQuarantined(entry []byte) bool { return len(entry) > 0 && entry[0]&entryQuarantined != 0 }

func hasIdentity(entry []byte, scope, key string) bool {
	r := wire.NewReader(entry[1:])
	var buf [64]byte
	return string(r.Field()) == scope && string(readID(&r, entry[0], buf[:0])) == key
}

// labelOf hashes a key, a reference or a request ID, for Find.
func (e *Engine) labelOf(text string) uint32 {
	return uint32(xxh3.HashStringSeed(text, e.desc.Seed) &^ e.opts.tuning.hashMask)
}

// describe is metaOf for an encoded entry.
func (e *Engine) describe(entry []byte, meta *logdb.Meta) error {
	w := newWorkspace()
	s := &w.Stored
	s.RequestIDs = w.requestIDs[:0]
	defer func() { // its strings point into memory that Pebble frees
		clear(w.requestIDs[:])
		w.release()
	}()
	if err := decodeEntry(entry, s); err != nil {
		return err
	}
	*meta = e.metaOf(s, e.hashOf(s.Scope, s.Key), meta.Labels[:0])
	return nil
}

// metaOf returns what a segment's summary keeps of a record, and appends its labels to labels.
// Open records need none, because Find searches them in memory.
func (e *Engine) metaOf(s *Stored, hash uint64, labels []uint32) logdb.Meta {
	meta := logdb.Meta{Hash: hash, Created: s.CreatedAt.UnixNano(), Pinned: !s.State.Settled(), Labels: labels}
	if !s.ExpiresAt.IsZero() {
		meta.Deadline = s.ExpiresAt.UnixNano()
	}
	if meta.Pinned {
		return meta
	}
	meta.KeyLabel = e.labelOf(s.Key)
	for _, id := range s.RequestIDs {
		meta.Labels = append(meta.Labels, e.labelOf(id))
	}
	if s.Reference != "" {
		meta.Labels = append(meta.Labels, e.labelOf(s.Reference))
	}
	return meta
}
