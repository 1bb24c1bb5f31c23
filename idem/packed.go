package idem

import (
	"bytes"
	"encoding/json"
	"slices"
)

// The parts of a record that few records have share the checkpoint's field, so that a store needs no
// column for each. They come first, as lines of JSON: the notes, and then the steps.

const (
	notesVersion = 1
	notesPrefix  = `{"idemkv.notes":`
)

type notes struct {
	Version    int        `json:"idemkv.notes"`
	Restored   bool       `json:"restored,omitzero"`
	Resolution Resolution `json:"resolution,omitzero"`
}

// PackCheckpoint returns Checkpoint, Steps, Restored and Resolution as the one field that a store
// saves for them all. For a record without the others, that is its Checkpoint.
func (s *Stored) PackCheckpoint() []byte {
	packed, log := s.Checkpoint, s.Steps
	if log == "" && (startsWith(packed, stepLogPrefix) || startsWith(packed, notesPrefix)) {
		log = emptyLog // so that a checkpoint which looks like notes or steps is not read as those
	}
	if log != "" {
		packed = append(append(append(make([]byte, 0, len(log)+1+len(packed)), log...), '\n'), packed...)
	}
	if s.Restored || s.Resolution != (Resolution{}) {
		line, _ := json.Marshal(notes{notesVersion, s.Restored, s.Resolution}) // no field can fail
		packed = slices.Concat(line, []byte("\n"), packed)
	}
	return packed
}

// UnpackCheckpoint sets the fields that PackCheckpoint has packed. Checkpoint shares its memory.
func (s *Stored) UnpackCheckpoint(packed []byte) {
	s.Steps, s.Restored, s.Resolution = "", false, Resolution{}
	for startsWith(packed, notesPrefix) { // an operator can put a further line in front, after a restore
		n := notes{Restored: s.Restored, Resolution: s.Resolution}
		line, rest, ok := bytes.Cut(packed, []byte("\n"))
		if !ok || json.Unmarshal(line, &n) != nil {
			break
		}
		s.Restored, s.Resolution, packed = n.Restored, n.Resolution, rest
	}
	if startsWith(packed, stepLogPrefix) {
		if log, rest, ok := bytes.Cut(packed, []byte("\n")); ok {
			s.Steps, packed = StepLog(log).orNone(), rest
		}
	}
	if s.Checkpoint = packed; len(packed) == 0 {
		s.Checkpoint = nil
	}
}

func startsWith(b []byte, prefix string) bool {
	return len(b) >= len(prefix) && string(b[:len(prefix)]) == prefix
}
