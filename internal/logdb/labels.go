package logdb

import (
	"bytes"
	"encoding/binary"
)

const (
	labelSize  = 4
	offsetSize = 3
)

// labels pairs the labels of a stretch's entries with their offsets. The labels
// stand apart, unsorted: one pass of bytes.Index costs less than reading them.
type labels struct {
	hashes, offsets []byte
}

func (ls *labels) add(hashes []uint32, pos Position) {
	offset := offsetOf(pos)
	for _, hash := range hashes {
		ls.hashes = binary.LittleEndian.AppendUint32(ls.hashes, hash)
		ls.offsets = append(ls.offsets, byte(offset), byte(offset>>8), byte(offset>>16))
	}
}

func (b *builder) appendLabels(dst []byte) []byte {
	return append(append(dst, b.labels.hashes...), b.labels.offsets...)
}

func parseLabels(stretch uint64, payload []byte) (labels, error) {
	if len(payload)%(labelSize+offsetSize) != 0 {
		return labels{}, damaged(frameOf(stretch, labelsFrame), "has malformed labels")
	}
	split := len(payload) / (labelSize + offsetSize) * labelSize
	return labels{payload[:split], payload[split:]}, nil
}

func (ls *labels) find(stretch uint64, label uint32) (found []Position) {
	needle := binary.LittleEndian.AppendUint32(nil, label)
	for at := 0; ; at++ {
		n := bytes.Index(ls.hashes[at:], needle)
		if n < 0 {
			return found
		}
		if at += n; at%labelSize == 0 {
			o := ls.offsets[at/labelSize*offsetSize:]
			found = append(found, frameOf(stretch, 0).position(0)|offsetOf(uint64(o[0])|uint64(o[1])<<8|uint64(o[2])<<16))
		}
	}
}

// Labelled returns the positions of a stretch's entries that carry label.
func (l *Log) Labelled(stretch uint64, label uint32) (found []Position, err error) {
	l.usageMu.Lock()
	if stretch >= l.active.usage.Stretch {
		defer l.usageMu.Unlock()
		return l.active.labels.find(l.active.usage.Stretch, label), nil
	}
	l.usageMu.Unlock()
	err = l.readDerived(frameOf(stretch, labelsFrame), func(f frame) error {
		ls, err := parseLabels(stretch, f.payload)
		found = ls.find(stretch, label)
		return err
	})
	return found, err
}
