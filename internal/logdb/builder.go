package logdb

// A builder makes the summary and the labels of a stretch from its entries.
type builder struct {
	usage  Usage
	items  []Item  // one for each entry
	frames []int32 // the index of each frame's first item
	ends   []Position
	labels labels
	meta   Meta
}

func (b *builder) reset(stretch uint64) {
	*b = builder{
		usage: Usage{Stretch: stretch, FirstDeadline: never, Due: never},
		items: b.items[:0], frames: b.frames[:0], ends: b.ends[:0],
		labels: labels{b.labels.hashes[:0], b.labels.offsets[:0]}, meta: b.meta,
	}
}

// reach notes that the stretch has frames up to id.
func (b *builder) reach(id frameID, time int64) {
	b.usage.Time = max(b.usage.Time, time)
	for len(b.frames) <= id.index() {
		b.frames = append(b.frames, int32(len(b.items)))
	}
}

// add takes the next entry, whose frame has been reached. It reports whether the
// entry replaces one of an earlier stretch.
func (b *builder) add(pos, replaces Position, entry Entry, describe func([]byte, *Meta) error) (earlier bool, err error) {
	if earlier = replaces != 0 && replaces-offsetOf(replaces) != pos-offsetOf(pos); earlier {
		b.ends = append(b.ends, replaces)
		b.usage.Ends++
	} else if replaces != 0 {
		old := b.item(replaces)
		if old == nil {
			return false, damaged(locate(pos, b.usage.Stretch), "replaces an entry that does not exist")
		}
		old.replaced = true
		b.usage.Live -= int64(old.Size)
	}

	item := Item{Position: pos, Size: int32(entry.Size())}
	if entry.Size() > 0 {
		if err := describe(entry.Head, &b.meta); err != nil {
			return false, err
		}
		item.Hash, item.Deadline, item.Pinned = b.meta.Hash, b.meta.Deadline, b.meta.Pinned
		b.labels.add(b.meta.Labels, pos)
		b.usage.Bytes += int64(entry.Size())
		b.usage.keep(item)
	}
	b.items = append(b.items, item)
	return earlier, nil
}

func (b *builder) item(pos Position) *Item {
	if frame := int(offsetOf(pos) >> slotBits); frame < len(b.frames) {
		if i := int(b.frames[frame]) + slotOf(pos) - 1; i >= 0 && i < len(b.items) && b.items[i].Position == pos {
			return &b.items[i]
		}
	}
	return nil
}

// rebuild fills b from the frames of a stretch up to last.
func (l *Log) rebuild(b *builder, last frameID) error {
	b.reset(last.stretch())
	return l.scan(last, func(id frameID, f frame) error { return b.addFrame(id, f, l.cfg.Describe) })
}

func (b *builder) addFrame(id frameID, f frame, describe func([]byte, *Meta) error) error {
	b.reach(id, f.time)
	return eachEntry(id, f.payload, func(pos, replaces Position, entry []byte) error {
		_, err := b.add(pos, replaces, Entry{Head: entry}, describe)
		return err
	})
}
