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

// A format covers the descriptor, the logs and backups. A store keeps the lowest one
// that describes it, so that a service can be rolled back for as long as possible.
const (
	firstFormat     = 1
	formatWithHoles = 2 // a log can lack segments after its oldest
	latestFormat    = formatWithHoles
)

const (
	descriptorHeader   = "idemkv format %d\n"
	descriptorChecksum = "crc32 %08x\n"
	maxDescriptorBytes = 1 << 20
)

// A descriptor is what a store keeps outside its logs.
type descriptor struct {
	Format  int       `json:"-"` // in the header
	ID      uint64    `json:"id,string"`
	Seed    uint64    `json:"seed,string"`
	Shards  int       `json:"shards"`
	Created time.Time `json:"created"`
	// Keys are the data keys, encrypted under the user's key.
	Keys []byte `json:"keys,omitempty"`

	timeline

	// The rest only serves Horizon. Gaps are in wall time, and the other times in store time.
	Retention time.Duration   `json:"retention"`
	Former    []pastRetention `json:"formerRetentions,omitempty"`
	Gaps      []Gap           `json:"gaps,omitempty"`
}

func randomUint64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:])
}

func (d *descriptor) encode() []byte {
	body, _ := json.Marshal(d) // no field can fail
	text := fmt.Appendf(nil, descriptorHeader+"%s\n", d.Format, body)
	return fmt.Appendf(text, descriptorChecksum, crc32.ChecksumIEEE(text))
}

// decodeDescriptor insists on the checksum: under a wrong seed every key would look new.
func decodeDescriptor(text []byte) (d descriptor, err error) {
	lines := bytes.SplitAfter(text, []byte("\n"))
	if _, err := fmt.Sscanf(string(lines[0]), descriptorHeader, &d.Format); err == nil && d.Format > latestFormat {
		return d, fmt.Errorf("%w: the data has format %d, and this release reads up to %d", ErrNewerFormat, d.Format, latestFormat)
	}
	if d.Format < firstFormat || len(lines) != 4 || len(lines[3]) > 0 ||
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
