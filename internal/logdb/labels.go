package logdb

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/idemkv/idemkv/internal/wire"
)

const (
	labelSize  = 4
	offsetSize = 3
)

// A labelList pairs labels with the offsets of their entries. The hashes are
// contiguous and unsorted: one pass of bytes.Index costs less than reading them from disk.
type labelList struct {
	hashes, offsets []byte
}

func (ls *labelList) add(pos Position, hashes ...uint32) {
	offset := offsetOf(pos)
	for _, hash := range hashes {
		ls.hashes = binary.LittleEndian.AppendUint32(ls.hashes, hash)
		ls.offsets = append(ls.offsets, byte(offset), byte(offset>>8), byte(offset>>16))
	}
}

func (ls *labelList) reset() { ls.hashes, ls.offsets = ls.hashes[:0], ls.offsets[:0] }
func (ls *labelList) appendTo(dst []byte) []byte {
	return append(append(dst, ls.hashes...), ls.offsets...)
}

func (ls *labelList) parse(data []byte) (ok bool) {
	split := len(data) / (labelSize + offsetSize) * labelSize
	ls.hashes, ls.offsets = data[:split], data[split:]
	return len(data)%(labelSize+offsetSize) == 0
}

func (ls *labelList) find(segment uint64, label uint32) (found []Position) {
	needle := binary.LittleEndian.AppendUint32(nil, label)
	for at := 0; ; at++ {
		n := bytes.Index(ls.hashes[at:], needle)
		if n < 0 {
			return found
		}
		if at += n; at%labelSize == 0 {
			o := ls.offsets[at/labelSize*offsetSize:]
			found = append(found, frameOf(segment, 0).position(0)|offsetOf(uint64(o[0])|uint64(o[1])<<8|uint64(o[2])<<16))
		}
	}
}

// labels are those of one segment.
type labels struct {
	keys, others labelList
	lacksKeys    bool // as before format 3
}

func (ls *labels) appendTo(dst []byte) []byte {
	dst = binary.AppendUvarint(dst, uint64(len(ls.keys.hashes)+len(ls.keys.offsets)))
	return ls.others.appendTo(ls.keys.appendTo(dst))
}

func (ls *labels) parse(f frame) (ok bool) {
	r := wire.NewReader(f.payload)
	if ls.lacksKeys = f.kind == kindLabelsWithoutKeys; !ls.lacksKeys && !ls.keys.parse(r.Field()) {
		return false
	}
	return ls.others.parse(r.Rest()) && !r.Bad()
}

// ErrNoKeyLabels is returned by Keyed for a segment that was sealed before format 3.
var ErrNoKeyLabels = errors.New("segment has no labels for its keys")

// Keyed returns the positions of a segment's entries whose KeyLabel is label.
func (l *Log) Keyed(segment uint64, label uint32) (found []Position, err error) {
	lacking := false
	err = l.readLabels(segment, func(ls *labels) { found, lacking = ls.keys.find(segment, label), ls.lacksKeys })
	if lacking {
		return nil, ErrNoKeyLabels
	}
	return found, err
}

// Labelled returns the positions of a segment's entries that have label among their Labels.
func (l *Log) Labelled(segment uint64, label uint32) (found []Position, err error) {
	err = l.readLabels(segment, func(ls *labels) { found = ls.others.find(segment, label) })
	return found, err
}

// readLabels passes visit the labels of any segment, the active one included.
func (l *Log) readLabels(segment uint64, visit func(*labels)) error {
	l.usageMu.Lock()
	if segment == l.active.usage.Segment {
		defer l.usageMu.Unlock()
		visit(&l.active.labels)
		return nil
	}
	l.usageMu.Unlock()
	return l.readDerived(frameOf(segment, labelsFrame), func(f frame) error {
		var ls labels
		if !ls.parse(f) {
			return damaged(frameOf(segment, labelsFrame), "has malformed labels")
		}
		visit(&ls)
		return nil
	})
}
