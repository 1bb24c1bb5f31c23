package idemkv

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

// Options configures Open. The zero value is safe.
type Options struct {
	// Retention is how long a key deduplicates after Complete or Fail. Replays do
	// not extend it. The default is 24 hours, and the limit 100 years.
	Retention time.Duration
	// Lease is how long an attempt stays in flight without a Renew before it is
	// indeterminate. The default is 30 seconds, and the limit a year.
	Lease time.Duration
	// IndeterminateRetention frees a key that has been indeterminate for this long,
	// after which its effect can run a second time. It applies to the attempts that
	// are written while it is set. By default such records never expire.
	IndeterminateRetention time.Duration

	// MaxResultBytes limits Result.Body. The default is 4 MiB, and the limit 256 MiB.
	MaxResultBytes int
	// MaxRecords is the number of records from which on new keys get ErrUnavailable.
	// The default is a billion, which takes up to 16 GB of memory.
	MaxRecords int64
	// MinFreeBytes is the free disk space below which new keys get ErrUnavailable.
	// The default is 2% of the volume, but 128 MiB to 8 GiB, and at most a quarter of it.
	MinFreeBytes int64
	// MaxWaiters limits the claims that wait under Request.Wait. Further ones get
	// ErrInFlight at once. The default is 65,536.
	MaxWaiters int

	// Shards is the number of logs, at most 64, each in a subdirectory that can be
	// another disk. On one disk, more shards only split the group commit. The number
	// is fixed when the store is created. The default is the number that the store
	// has, or 1 for a new one.
	Shards int
	// CacheBytes is the memory for blocks read from disk. The default is 64 MiB.
	CacheBytes int64

	// EncryptionKey is 32 random bytes that encrypt everything but sizes and the
	// store's settings. Whether a store is encrypted is fixed when it is created or restored.
	EncryptionKey []byte
	// OldEncryptionKeys rotates the key: a store under one of these is switched to
	// EncryptionKey by Open, and the old key no longer opens it.
	OldEncryptionKeys [][]byte

	// MustExist makes a missing store ErrNotStore, where Open would create an empty
	// one. Set it if a volume that failed to mount must not look like no keys.
	MustExist bool
	// Tool marks an opener that is not the service, such as a repair script. It implies
	// MustExist, and its Retention is not taken for the service's, so Horizon stays true.
	Tool bool
	// ReadOnly opens an existing store without changing it. Writes get ErrUnavailable.
	ReadOnly bool

	// Observer is told of each transition, replay and refusal, on the goroutine of
	// the call and before that returns. It must be quick, and safe for concurrent use.
	Observer func(Event)
	// Logger receives warnings about the disk and about compaction. By default
	// nothing is printed.
	Logger *slog.Logger
	// Now replaces the store's clock, for tests: leases and retention then follow its every
	// step. It must be safe for concurrent use. The default clock never steps.
	Now func() time.Time
	// FS replaces the operating system's file system, for tests that inject faults
	// or latency. File modes and the directory lock are then up to it.
	FS vfs.FS

	tuning tuning
}

// tuning lets tests reach in seconds what takes a real store gigabytes or luck.
type tuning struct {
	stretchBytes int64
	hashMask     uint64 // the bits of each hash that are forced to zero
	system       system
	// manualCompaction turns background compaction off.
	manualCompaction bool
	// compactionStep is called between the steps of a compaction.
	compactionStep func(step string)
}

const maxShards = 64

// resolve checks the options and fills in defaults.
func (o *Options) resolve() (Rules, error) {
	rules := Rules{o.Retention, o.Lease, o.IndeterminateRetention, o.MaxResultBytes}
	if err := rules.Resolve(); err != nil {
		return rules, err
	}
	if o.Shards < 0 || o.Shards > maxShards {
		return rules, fmt.Errorf("%w: Shards is %d, and must be 0 (the default) to %d", ErrInvalid, o.Shards, maxShards)
	}
	for field, value := range map[string]int64{
		"MaxRecords": o.MaxRecords, "MinFreeBytes": o.MinFreeBytes, "MaxWaiters": int64(o.MaxWaiters), "CacheBytes": o.CacheBytes,
	} {
		if value < 0 {
			return rules, fmt.Errorf("%w: %s is negative", ErrInvalid, field)
		}
	}
	if o.EncryptionKey != nil || len(o.OldEncryptionKeys) > 0 {
		for _, key := range o.masterKeys() {
			if len(key) != crypt.KeySize {
				return rules, fmt.Errorf("%w: a key has %d bytes, and must have %d (decode hex or base64 first)", ErrEncryptionKey, len(key), crypt.KeySize)
			}
		}
	}

	o.MaxRecords = cmp.Or(o.MaxRecords, 1_000_000_000)
	o.MaxWaiters = cmp.Or(o.MaxWaiters, DefaultMaxWaiters)
	o.CacheBytes = cmp.Or(o.CacheBytes, 64<<20)
	o.MustExist = o.MustExist || o.ReadOnly || o.Tool
	if o.tuning.system.wall == nil {
		o.tuning.system = thisSystem
	}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	if o.FS == nil {
		o.FS = disk.OS
	}
	return rules, nil
}

// masterKeys returns the present key, then the old ones.
func (o *Options) masterKeys() [][]byte {
	return append([][]byte{o.EncryptionKey}, o.OldEncryptionKeys...)
}
