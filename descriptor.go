package idemkv

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/idemkv/idemkv/internal/crypt"
)

// formatVersion covers the descriptor, the logs and backups.
const formatVersion = 1

const (
	descriptorHeader   = "idemkv format %d\n"
	descriptorChecksum = "crc32 %08x\n"
	maxDescriptorBytes = 1 << 20
)

// A descriptor is what a store keeps outside its logs.
type descriptor struct {
	ID      uint64    `json:"id,string"`
	Seed    uint64    `json:"seed,string"`
	Shards  int       `json:"shards"`
	Created time.Time `json:"created"`
	// Keys are the data keys, encrypted under the user's key.
	Keys []byte `json:"keys,omitempty"`

	// ClockLag is how far the store's clock was last seen behind the wall clock.
	ClockLag time.Duration `json:"clockLag,omitempty"`

	// The rest only serves Horizon.
	Retention time.Duration   `json:"retention"`
	Former    []pastRetention `json:"formerRetentions,omitempty"`
	Gaps      []Gap           `json:"gaps,omitempty"`
}

type pastRetention struct {
	Retention time.Duration `json:"retention"`
	Until     time.Time     `json:"until"`
}

func randomUint64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:])
}

func (d *descriptor) encode() []byte {
	body, _ := json.Marshal(d) // no field can fail
	text := fmt.Appendf(nil, descriptorHeader+"%s\n", formatVersion, body)
	return fmt.Appendf(text, descriptorChecksum, crc32.ChecksumIEEE(text))
}

// decodeDescriptor insists on the checksum: under a wrong seed every key would look new.
func decodeDescriptor(text []byte) (d descriptor, err error) {
	lines := bytes.SplitAfter(text, []byte("\n"))
	var version int
	if _, err := fmt.Sscanf(string(lines[0]), descriptorHeader, &version); err == nil && version > formatVersion {
		return d, fmt.Errorf("%w: the data has format %d, and this release reads up to %d", ErrNewerFormat, version, formatVersion)
	}
	if version != formatVersion || len(lines) != 4 || len(lines[3]) > 0 ||
		string(lines[2]) != fmt.Sprintf(descriptorChecksum, crc32.ChecksumIEEE(slices.Concat(lines[0], lines[1]))) ||
		json.Unmarshal(lines[1], &d) != nil || d.Shards < 1 || d.Shards > maxShards {
		return d, fmt.Errorf("%w: the %s descriptor fails its checksum", ErrDamaged, descriptorName)
	}
	return d, nil
}

// unlock returns the data keys, nil for a plain store, and whether they are
// still under one of the old keys.
func (d *descriptor) unlock(opts *Options) (keys *crypt.Keyring, old bool, err error) {
	switch {
	case d.Keys == nil:
		return nil, false, nil
	case opts.EncryptionKey == nil:
		return nil, false, fmt.Errorf("%w: the data is encrypted, and no key was given", ErrEncryptionKey)
	}
	for i, master := range opts.masterKeys() {
		if keys, err := crypt.Unwrap(master, d.Keys); err == nil {
			return keys, i > 0, nil
		}
	}
	return nil, false, fmt.Errorf("%w: the data is encrypted under another key", ErrEncryptionKey)
}

// rekey adds a data key for all that is written from now on, and puts the ring under master.
func (d *descriptor) rekey(keys *crypt.Keyring, master []byte) {
	keys.AddKey()
	d.Keys = keys.Wrap(master)
}

// newKeys gives a new store its first data key under master, or none if that is nil.
func (d *descriptor) newKeys(master []byte) *crypt.Keyring {
	if d.Keys = nil; master == nil {
		return nil
	}
	keys := new(crypt.Keyring)
	d.rekey(keys, master)
	return keys
}

// setRetention remembers a shorter former retention for as long as it narrows the horizon.
func (d *descriptor) setRetention(retention time.Duration, now time.Time) {
	former := append(slices.Clone(d.Former), pastRetention{d.Retention, now.UTC()})
	d.Former = nil
	for _, p := range former {
		// A later change from a retention no longer than p's makes p irrelevant.
		d.Former = append(slices.DeleteFunc(d.Former, func(q pastRetention) bool { return q.Retention >= p.Retention }), p)
	}
	d.Retention = retention
}

func (d *descriptor) horizon(now time.Time) Horizon {
	bounds := []time.Time{d.Created, now.Add(-d.Retention)}
	for _, p := range d.Former {
		bounds = append(bounds, slices.MinFunc([]time.Time{p.Until, now.Add(-p.Retention)}, time.Time.Compare))
	}
	since := slices.MaxFunc(bounds, time.Time.Compare)
	return Horizon{since, slices.DeleteFunc(slices.Clone(d.Gaps), func(g Gap) bool { return g.To.Before(since) })}
}
