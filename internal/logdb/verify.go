package logdb

import "bytes"

// Verify reads every frame of a stretch, and checks its summary and labels
// against its entries.
func (l *Log) Verify(stretch uint64) error {
	last := l.lastFrameOf(stretch)
	if last < frameOf(stretch, 0) {
		return nil
	}
	var b builder
	if err := l.rebuild(&b, last); err != nil || last.index() != labelsFrame-1 {
		return err
	}
	for index, want := range map[int][]byte{labelsFrame: b.appendLabels(nil), summaryFrame: b.appendSummary(nil)} {
		id := frameOf(stretch, index)
		err := l.readFrame(id, func(f frame) error {
			if !bytes.Equal(f.payload, want) {
				return damaged(id, "does not match the stretch's entries")
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
