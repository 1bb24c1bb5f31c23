// Package logdb is an append-only log of opaque entries on Pebble.
//
// Entries are packed into frames, each the value of one Pebble key, and the keys
// ascend. So tables never overlap and Pebble rewrites nothing. Frames form
// segments. A sealed segment ends in a summary of its entries, from which the
// caller rebuilds its index, and segments leave the log whole.
package logdb

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

// Errors of a log. Any other one comes from the file system.
var (
	ErrClosed    = errors.New("log is closed")
	ErrDamaged   = idem.ErrDamaged
	ErrDropped   = errors.New("position has left the log")
	ErrSuspended = errors.New("a write failed")
	ErrReadOnly  = errors.New("opened read-only")
	ErrFull      = errors.New("log holds as many segments as it can address")
)

// Suspended returns the error of a call that a failed write keeps from the log. It matches
// ErrSuspended and that failure, but never ErrDamaged: it says nothing of what the call wanted to read.
func Suspended(failure error) error { return suspension{failure} }

type suspension struct{ failure error }

func (s suspension) Error() string      { return s.failure.Error() }
func (s suspension) As(target any) bool { return errors.As(s.failure, target) }

func (s suspension) Is(target error) bool {
	return target == ErrSuspended || target != ErrDamaged && errors.Is(s.failure, target)
}

// Config describes a log.
type Config struct {
	Dir  string
	Disk *disk.Guard
	// ID ties the directory to its owner, so that it cannot stand in for another.
	ID           uint64
	ReadOnly     bool
	SegmentBytes int64
	Caches       *Caches
	Keys         *crypt.Keyring // nil for no encryption
	Logger       *slog.Logger
	// Checkpoint, if it is from Log.Checkpoint, has Open load only the pinned entries of the
	// segments that it covers. So does MaxLoad, unless it is zero, for the older segments
	// once that many entries are loaded. See Log.Unloaded.
	Checkpoint []byte
	MaxLoad    int64
	// Describe fills in meta for a non-empty entry. It may reuse meta.Labels.
	Describe func(entry []byte, meta *Meta) error
	// Committed is told of each group commit.
	Committed func(entries, bytes int, took time.Duration)
}

// Meta is what a summary keeps of an entry.
type Meta struct {
	Hash     uint64 // 40 bits
	Created  int64  // of the record that the entry is a version of; only a salvage uses it
	Deadline int64  // when the entry dies by itself; zero for never
	Pinned   bool   // the caller keeps it in memory, and expects to replace it
	// An entry that is not pinned can be found by these; see Log.Keyed and Log.Labelled.
	KeyLabel uint32
	Labels   []uint32
}

// A Log is safe for concurrent use.
type Log struct {
	cfg    Config
	oldest atomic.Uint64 // the number of the oldest segment
	latest atomic.Int64

	unloaded, checkpointed uint64 // see Unloaded

	// Lock order: using or the flush gate, then any one of queueMu, usageMu and snapshotsMu.
	// using is held for reading around each use of db outside the committer.
	using sync.RWMutex
	db    *pebble.DB
	noDB  error // why db is nil
	mover *mover

	queueMu     sync.Mutex
	queue       []*batch
	spare       contents // the last batch's arrays, for reuse
	wanted      int      // the size of batch at which the committer wants to be woken
	nextFrame   frameID
	nextOldest  uint64
	activeBytes int64 // in the segment of nextFrame, queued entries included
	refusal     error // why the log takes no writes, while it has no committer
	wake        chan struct{}

	// Only the committer writes these.
	head       vfs.File
	writer     frameWriter
	stopped    chan struct{} // nil while there is no committer
	muddled    error         // the active segment's account does not match its frames, which only a bug can cause
	committing atomic.Pointer[batch]

	usageMu  sync.Mutex
	sealed   []Usage // ascending, from the oldest segment
	active   builder // of the frames that are acknowledged, and no others
	ledgers  ledgers
	suspects map[uint64]Suspect

	snapshotsMu sync.Mutex
	snapshots   map[*Snapshot]struct{}
}

// use runs do while the database is open. After a failed write it returns ErrSuspended
// instead of do's error, because Pebble then refers to files that do not exist.
func (l *Log) use(do func() error) (err error) {
	l.using.RLock()
	defer l.using.RUnlock()
	if l.db == nil {
		return l.noDB
	}
	if l.cfg.Disk.Err() == nil {
		err = classify(do())
	}
	if failure := l.cfg.Disk.Err(); failure != nil {
		return Suspended(failure)
	}
	return err
}

// Close commits what is queued and releases the directory.
func (l *Log) Close() error { return l.stop(ErrClosed) }

// stop ends the committer and closes the database. From then on calls get why.
func (l *Log) stop(why error) error {
	l.queueMu.Lock()
	l.refusal = why
	l.queueMu.Unlock()
	if l.stopped != nil {
		nudge(l.wake)
		<-l.stopped
		l.stopped = nil
	}
	if l.mover != nil {
		l.mover.close()
		l.cfg.Disk.Fail(errors.Join(l.head.Sync(), l.head.Close()))
		l.mover = nil
	}

	l.using.Lock()
	defer l.using.Unlock()
	l.noDB = why
	if l.db == nil {
		return nil
	}
	for s := range l.snapshots {
		s.closeIterator(why)
	}
	err := l.db.Close()
	l.db = nil
	return err
}
