package idemkv

import (
	"fmt"
	"slices"
	"strings"
)

// State is where a record stands.
type State uint8

// The states.
const (
	// StateFree is that of a key without a record, as after Release or Void.
	StateFree State = iota
	StateInFlight
	StateCompleted
	StateFailed
	StateIndeterminate
)

var stateNames = []string{"free", "in-flight", "completed", "failed", "indeterminate"}

// Settled reports whether s is completed or failed.
func (s State) Settled() bool { return s == StateCompleted || s == StateFailed }

// String returns the state's name in lower case.
func (s State) String() string { return nameOf(int(s), stateNames...) }

// MarshalText implements encoding.TextMarshaler.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler. Case and word separators do not count.
func (s *State) UnmarshalText(text []byte) error {
	bare := strings.NewReplacer("-", "", "_", "", " ", "").Replace
	i := slices.IndexFunc(stateNames, func(name string) bool { return strings.EqualFold(bare(name), bare(string(text))) })
	if i < 0 {
		return fmt.Errorf("%w: state must be one of %s", ErrInvalid, strings.Join(stateNames[1:], ", "))
	}
	*s = State(i)
	return nil
}
