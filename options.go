package idemkv

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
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

	// MaxRecords limits the number of records. At the limit, new keys get ErrUnavailable.
	// The default is a billion, which takes up to 16 GB of memory.
	MaxRecords int64
	// MinFreeBytes is the free disk space below which new keys get ErrUnavailable.
	// The default is 2% of the volume, but 128 MiB to 8 GiB, and at most a quarter of it.
	MinFreeBytes int64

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
	// manualCompaction turns background compaction off.
	manualCompaction bool
	// compactionStep is called between the steps of a compaction.
	compactionStep func(step string)
}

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

	o.MaxRecords = cmp.Or(o.MaxRecords, 1_000_000_000)
	o.CacheBytes = cmp.Or(o.CacheBytes, 64<<20)
	o.MustExist = o.MustExist || o.ReadOnly || o.Tool
	if o.FS == nil {
		o.FS = disk.OS
	}
	return rules, crypt.CheckAllowed(o.EncryptionKey)
}
