package logdb

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"runtime"
	"syscall"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable/block"

	"github.com/idemkv/idemkv/internal/disk"
)

// Small memtables keep the WAL files small, and have Pebble reuse them early.
const (
	memTableBytes = 8 << 20
	memTables     = 4
)

// blockTarget is the size up to which small frames share a block. A larger frame ends its block.
// Damage takes a whole block, so this keeps a quiet store's losses to a few records.
const blockTarget = 2100

// Caches are shared by the logs of one store.
type Caches struct {
	blocks *pebble.Cache
	files  *pebble.FileCache
}

// NewCaches returns caches with blockBytes for blocks, on top of the memtables
// of that many logs, which Pebble charges to the same budget.
func NewCaches(blockBytes int64, logs int) *Caches {
	return &Caches{
		blocks: pebble.NewCache(blockBytes + int64(logs)*2*memTableBytes),
		files:  pebble.NewFileCache(min(runtime.GOMAXPROCS(0), 16), disk.TableShare()),
	}
}

// Close frees the caches once their logs are closed.
func (c *Caches) Close() {
	c.files.Unref()
	c.blocks.Unref()
}

type access uint8

const (
	accessCreate access = iota
	accessRead
	accessWrite
)

// openPebble needs a mover unless it opens for reading.
func (c *Config) openPebble(mode access, m *mover) (*pebble.DB, error) {
	opts := &pebble.Options{
		FS:                 c.Disk,
		Cache:              c.Caches.blocks,
		FileCache:          c.Caches.files,
		ErrorIfExists:      mode == accessCreate,
		ErrorIfNotExists:   mode != accessCreate,
		ReadOnly:           mode == accessRead,
		FormatMajorVersion: pebble.FormatValueSeparation, // the first with WAL damage detection and footer checksums
		Logger:             pebbleLogger{c.Logger, c.Disk},
		EventListener: &pebble.EventListener{
			// The read that met it returns the error. The default is to exit.
			DataCorruption: func(pebble.DataCorruptionInfo) {},
			// Pebble would retry for ever while writers stall.
			BackgroundError: c.Disk.Fail,
		},
		MemTableSize:                memTableBytes,
		MemTableStopWritesThreshold: memTables,
		DisableTableStats:           true,
		DisableAutomaticCompactions: true,               // see mover
		LBaseMaxBytes:               math.MaxInt64 / 16, // no levels between the first and the last
		MaxManifestFileSize:         1 << 20,
	}
	if m != nil {
		opts.FS = gatedFS{c.Disk, &m.gate}
		opts.EventListener.FlushEnd = m.flushed
		opts.EventListener.WALCreated = func(pebble.WALCreateInfo) { m.gate.count(+1) } // each memtable has one
	}
	opts.Experimental.ReadSamplingMultiplier = -1
	opts.Experimental.CompactionScheduler = atOnce{}
	opts.Experimental.SpanPolicyFunc = splitTables
	opts.TargetFileSizes[0] = 4 * memTableBytes
	opts.FlushSplitBytes = math.MaxInt64 / 16
	opts.Levels[0].BlockSize, opts.Levels[0].BlockSizeThreshold = blockTarget, 50
	opts.Levels[0].IndexBlockSize = 1 << 20 // one level of index, so a cold read loads one block
	opts.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.UniformDBCompressionSettings(c.compression()) })

	db, err := pebble.Open(c.Dir, opts)
	if failure := c.Disk.Err(); failure != nil {
		if err == nil {
			_ = db.Close()
		}
		return nil, failure
	}
	// Pebble does not mark a table of the wrong size, or a lost marker file, as corruption.
	if _, system := errors.AsType[syscall.Errno](err); err != nil && mode == accessRead && !system && !errors.Is(err, disk.ErrLocked) {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return db, classify(err)
}

// compression costs about as much time as writing the saved bytes would. So it is used even
// for a gain of 3%, which is all that results that are already compressed allow.
func (c *Config) compression() *block.CompressionProfile {
	if c.Keys != nil {
		return block.NoCompression
	}
	profile := *block.MinLZCompression
	profile.MinReductionPercent = 3
	return &profile
}

// splitTables ends a table where a segment's entries end, and again after its
// summary. A drop then removes whole files, a restart opens only small ones,
// and damage to a summary spares the frames that it is rebuilt from.
func splitTables(startKey []byte) (pebble.SpanPolicy, []byte, error) {
	id := frameOfKey(startKey)
	end := frameOf(id.segment(), labelsFrame)
	if id >= end {
		end = frameOf(id.segment()+1, 0)
	}
	return pebble.SpanPolicy{}, end.key(), nil
}

// classify marks the errors that mean damage rather than a failing device.
func classify(err error) error {
	if err == nil || errors.Is(err, ErrDamaged) {
		return err
	}
	if info := pebble.ExtractDataCorruptionInfo(err); info != nil {
		return fmt.Errorf("%w: %s: %w", ErrDamaged, info.Path, info.Details)
	}
	if pebble.IsCorruptionError(err) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, pebble.ErrDBDoesNotExist) {
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return err
}

// pebbleLogger turns Pebble's wish to exit the process into a latched error.
type pebbleLogger struct {
	logger *slog.Logger
	disk   *disk.Guard
}

func (p pebbleLogger) Infof(format string, args ...any) {
	p.logger.Debug("idemkv: pebble", "message", fmt.Sprintf(format, args...))
}

func (p pebbleLogger) Errorf(format string, args ...any) {
	p.logger.Error("idemkv: pebble", "message", fmt.Sprintf(format, args...))
}

func (p pebbleLogger) Fatalf(format string, args ...any) {
	p.disk.Fail(fmt.Errorf("pebble gave up: "+format, args...))
}

// atOnce is a compaction scheduler that lets each move start at once. Pebble's own
// has a goroutine, which an Open that fails leaves behind.
type atOnce struct{}

func (atOnce) Register(int, pebble.DBForCompaction)              {}
func (atOnce) Unregister()                                       {}
func (atOnce) TrySchedule() (bool, pebble.CompactionGrantHandle) { return true, atOnce{} }
func (atOnce) UpdateGetAllowedWithoutPermission()                {}
func (atOnce) Started()                                          {}
func (atOnce) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (atOnce) CumulativeStats(pebble.CompactionGrantHandleStats) {}
func (atOnce) Done()                                             {}

// nudge wakes the goroutine that receives from wake, without ever blocking.
func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
