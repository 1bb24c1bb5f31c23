package logdb

const firstStretch = 1

// Create makes an empty log in a directory that holds none.
func Create(cfg Config, now int64) error { return createAt(cfg, firstStretch, now) }

func createAt(cfg Config, stretch uint64, now int64) error {
	im, err := NewImporter(cfg, nil)
	if err != nil {
		return err
	}
	im.writer.put(frameOf(stretch, 0), frame{kind: kindEntries, time: now, floor: stretch})
	return im.Close()
}
