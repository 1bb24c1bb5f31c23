package idemkv

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/host"
	"github.com/idemkv/idemkv/internal/storedir"
	"github.com/idemkv/idemkv/internal/storetime"
)

// Options configures Open. The zero value is safe.
type Options struct {
	// These are the options of every store, which [driver.Options] describes. By default
	// keys are kept for 24 hours, a lease lasts 30 seconds, and a result can have 4 MiB.
	Retention, Lease, IndeterminateRetention time.Duration
	MaxResultBytes, MaxWaiters               int
	Observer                                 func(Event)
	Logger                                   *slog.Logger
	Now                                      func() time.Time

	// MaxIndexBytes limits the memory of the index: 16 bytes for each of the latest few million
	// records, a little over one for each older one, and all the bytes of those that are in
	// flight or indeterminate. At the limit, new keys get ErrFull.
	// The default is about a quarter of what the process may use, by GOMEMLIMIT, its cgroup
	// and the machine. The process can take twice as much for it.
	MaxIndexBytes int64
	// MaxRecords limits the number of records in the same way. By default only
	// MaxIndexBytes does. Setting it raises the default of that, if the records need more.
	MaxRecords int64
	// MinFreeBytes is the free disk space that new keys leave alone: they get ErrFull unless
	// there is room above it for the results of the attempts in flight. The default is 2% of
	// the volume, but 128 MiB to 8 GiB, and at most a quarter of it.
	MinFreeBytes int64

	// Shards is the number of logs, at most 64, each in a subdirectory that can be
	// another disk. On one disk, more shards only split the group commit. The number
	// is fixed when the store is created. The default is the number that the store
	// has, or 1 for a new one.
	Shards int
	// CacheBytes is the memory for blocks read from disk. The default is 64 MiB, or a
	// sixteenth of what the process may use if that is less.
	CacheBytes int64

	// EncryptionKey is 32 random bytes that encrypt everything but sizes and the
	// store's settings. Whether a store is encrypted is fixed when it is created or restored.
	EncryptionKey []byte
	// OldEncryptionKeys rotates the key: a store under one of these is switched to
	// EncryptionKey by Open, and the old key no longer opens it.
	OldEncryptionKeys [][]byte

	// LockWait is how long Open waits for a directory that another process still holds, as
	// in a rolling restart, before it returns ErrInUse. By default it does not wait.
	LockWait time.Duration
	// MustExist makes a missing store ErrNotStore, where Open would create an empty
	// one. Set it if a volume that failed to mount must not look like no keys.
	MustExist bool
	// Tool marks an opener that is not the service, such as a repair script. It implies
	// MustExist, and its Retention is not taken for the service's, so Horizon stays true.
	// It opens a store that would get ErrPartialCopy, so that the copy can be finished.
	// It does not open a store of an older format for writing, which would lock an older service out.
	Tool bool
	// ReadOnly opens an existing store without changing it. Writes get ErrUnavailable.
	ReadOnly bool

	// FS replaces the operating system's file system, for tests that inject faults
	// or latency. File modes and the directory lock are then up to it.
	FS vfs.FS

	tuning tuning
}

// tuning lets tests reach in seconds what takes a real store gigabytes or luck.
type tuning struct {
	segmentBytes int64
	hashMask     uint64 // the bits of each hash that are forced to zero
	system       storetime.System
	// tableRecords replaces maxTableRecords.
	tableRecords int64
	// memory replaces what the process may use.
	memory int64
	// patience is how long an update waits for the store to heal; negative for not at all.
	patience time.Duration
	// healSpeedup divides the pauses between tries to heal and to settle.
	healSpeedup     time.Duration
	ioErrorPatience time.Duration
	// manualCompaction turns background compaction off.
	manualCompaction bool
	// compactionStep is called between the steps of a compaction.
	compactionStep func(step string)
}

// fixedMemory is about what a busy store takes whatever it holds: caches, memtables and buffers.
const fixedMemory = 128 << 20

// bytesForRecords returns a MaxIndexBytes that holds that many records, even if packing falls behind.
func bytesForRecords(n int64) int64 { return min(n, 3*maxTableRecords)*recordBytes + min(n, 1<<50)*2 }

// resolve checks the options and fills in defaults.
func (o *Options) resolve() (Rules, error) {
	shared := driver.Options{
		Retention: o.Retention, Lease: o.Lease, IndeterminateRetention: o.IndeterminateRetention,
		MaxResultBytes: o.MaxResultBytes, MaxWaiters: o.MaxWaiters, Logger: o.Logger,
	}
	rules, err := shared.Resolve()
	if err != nil {
		return rules, err
	}
	o.MaxWaiters, o.Logger = shared.MaxWaiters, shared.Logger
	if o.Shards < 0 || o.Shards > storedir.MaxShards {
		return rules, fmt.Errorf("%w: Shards is %d, and must be 0 (the default) to %d", ErrInvalid, o.Shards, storedir.MaxShards)
	}
	for field, value := range map[string]int64{
		"MaxRecords": o.MaxRecords, "MinFreeBytes": o.MinFreeBytes, "CacheBytes": o.CacheBytes,
		"MaxIndexBytes": o.MaxIndexBytes, "LockWait": int64(o.LockWait),
	} {
		if value < 0 {
			return rules, fmt.Errorf("%w: %s is negative", ErrInvalid, field)
		}
	}
	if o.EncryptionKey != nil || len(o.OldEncryptionKeys) > 0 {
		for _, key := range append([][]byte{o.EncryptionKey}, o.OldEncryptionKeys...) {
			if len(key) != crypt.KeySize {
				return rules, fmt.Errorf("%w: a key has %d bytes, and must have %d (decode hex or base64 first)", ErrEncryptionKey, len(key), crypt.KeySize)
			}
		}
	}

	memory := cmp.Or(o.tuning.memory, host.Memory())
	o.MaxIndexBytes = cmp.Or(o.MaxIndexBytes, max((memory-fixedMemory)/4, memory/8, bytesForRecords(o.MaxRecords)+memory/16))
	o.tuning.tableRecords = cmp.Or(o.tuning.tableRecords, min(maxTableRecords, o.MaxIndexBytes/recordBytes/3))
	o.MaxRecords = cmp.Or(o.MaxRecords, math.MaxInt64)
	o.CacheBytes = cmp.Or(o.CacheBytes, min(64<<20, memory/16))
	o.tuning.patience = cmp.Or(o.tuning.patience, min(rules.Lease, DefaultLease))
	o.tuning.healSpeedup = cmp.Or(o.tuning.healSpeedup, 1)
	o.tuning.ioErrorPatience = cmp.Or(o.tuning.ioErrorPatience, ioErrorPatience)
	o.MustExist = o.MustExist || o.ReadOnly || o.Tool
	if o.FS == nil {
		o.FS = disk.OS
	}
	return rules, crypt.CheckAllowed(o.EncryptionKey)
}
