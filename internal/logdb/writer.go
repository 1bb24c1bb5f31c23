package logdb

import (
	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
)

// A frameWriter gathers frames, encrypted if there are keys, in a Pebble batch.
type frameWriter struct {
	batch *pebble.Batch
	keys  *crypt.Keyring
	id    frameID
	buf   []byte // the frame between begin and end

	sealer        *crypt.Sealer
	sealerStretch uint64
}

func newFrameWriter(db *pebble.DB, keys *crypt.Keyring) frameWriter {
	return frameWriter{batch: db.NewBatch(pebble.WithMaxRetainedSizeBytes(2 * maxBatchBytes)), keys: keys}
}

func (w *frameWriter) begin(id frameID, header frame) {
	w.id, w.buf = id, header.appendHeader(w.buf[:0], id)
}

func (w *frameWriter) end() {
	if w.keys == nil {
		_ = w.batch.Set(w.id.key(), w.buf, nil) // fails only in an indexed batch
		return
	}
	if w.sealerStretch != w.id.stretch() {
		w.sealer, w.sealerStretch = w.keys.NewSealer(), w.id.stretch()
	}
	op := w.batch.SetDeferred(keySize, len(w.buf)+crypt.Overhead)
	copy(op.Key, w.id.key())
	w.sealer.Seal(op.Value[:0], uint64(w.id), w.buf)
	_ = op.Finish() // likewise
}

func (w *frameWriter) commit(opts *pebble.WriteOptions) error {
	defer w.batch.Reset()
	return w.batch.Commit(opts)
}

func (w *frameWriter) put(id frameID, f frame) {
	w.begin(id, f)
	w.buf = append(w.buf, f.payload...)
	w.end()
}

// putDerived adds the labels and the summary of a whole stretch.
func (w *frameWriter) putDerived(b *builder, floor uint64) {
	w.begin(frameOf(b.usage.Stretch, labelsFrame), frame{kind: kindLabels, time: b.usage.Time, floor: floor})
	w.buf = b.appendLabels(w.buf)
	w.end()
	w.begin(frameOf(b.usage.Stretch, summaryFrame), frame{kind: kindSummary, time: b.usage.Time, floor: floor})
	w.buf = b.appendSummary(w.buf)
	w.end()
}
