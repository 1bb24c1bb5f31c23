package storedir

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/storetime"
)

// A format covers the descriptor, the logs and backups. All are read, and only the latest is written.
const (
	FirstFormat  = 1
	LatestFormat = 3
)

// MaxShards is the most shards that a store can have.
const MaxShards = 64

const (
	descriptorHeader   = "idemkv format %d\n"
	descriptorChecksum = "crc32 %08x\n"
	maxDescriptorBytes = 1 << 20
)

// A Descriptor is what a store keeps outside its logs.
type Descriptor struct {
	Format  int       `json:"-"` // in the header
	ID      uint64    `json:"id,string"`
	Seed    uint64    `json:"seed,string"`
	Shards  int       `json:"shards"`
	Created time.Time `json:"created"`
	// Keys are the data keys, encrypted under the user's key.
	Keys []byte `json:"keys,omitempty"`
	// Signature ties ID, Seed and Shards to Keys. Stores of earlier releases have none.
	Signature []byte `json:"signature,omitempty"`

	storetime.Timeline

	// Bookmarks are those of idem.Portable, by their source. They can hold a key, so they are encrypted if the store is.
	Bookmarks map[string][]byte `json:"bookmarks,omitempty"`

	// The rest only serves Horizon. Gaps are in wall time, and the other times in store time.
	Retention time.Duration   `json:"retention"`
	Former    []pastRetention `json:"formerRetentions,omitempty"`
	Gaps      []idem.Gap      `json:"gaps,omitempty"`
	// Copied is when records last came from another store.
	Copied time.Time `json:"copied,omitzero"`
}

// RandomUint64 returns a value for a descriptor's ID or Seed.
func RandomUint64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:])
}

// Encode returns the text of the descriptor file.
func (d *Descriptor) Encode() []byte {
	body, _ := json.Marshal(d) // no field can fail
	text := fmt.Appendf(nil, descriptorHeader+"%s\n", d.Format, body)
	return fmt.Appendf(text, descriptorChecksum, crc32.ChecksumIEEE(text))
}

// DecodeDescriptor refuses text that fails its checksum, since with a wrong seed every key would look new.
func DecodeDescriptor(text []byte) (d Descriptor, err error) {
	lines := bytes.SplitAfter(text, []byte("\n"))
	if _, err := fmt.Sscanf(string(lines[0]), descriptorHeader, &d.Format); err == nil && d.Format > LatestFormat {
		return d, fmt.Errorf("%w: the data has format %d, and this release reads up to %d", idem.ErrNewerFormat, d.Format, LatestFormat)
	}
	if d.Format < FirstFormat || len(lines) != 4 || len(lines[3]) > 0 ||
		string(lines[2]) != fmt.Sprintf(descriptorChecksum, crc32.ChecksumIEEE(slices.Concat(lines[0], lines[1]))) ||
		json.Unmarshal(lines[1], &d) != nil || d.Shards < 1 || d.Shards > MaxShards {
		return d, fmt.Errorf("%w: the %s descriptor fails its checksum", idem.ErrDamaged, DescriptorName)
	}
	return d, nil
}

// OpenKeys decrypts the data keys with master, or else with one of former, and reports
// whether it took a former one. A plain store has no keys.
func (d *Descriptor) OpenKeys(master []byte, former [][]byte) (keys *crypt.Keyring, old bool, err error) {
	switch {
	case d.Keys == nil:
		return nil, false, nil
	case master == nil:
		return nil, false, fmt.Errorf("%w: the data is encrypted, and no key was given", idem.ErrEncryptionKey)
	}
	for i, key := range append([][]byte{master}, former...) {
		keys, err := crypt.Unwrap(key, d.Keys)
		if err != nil {
			continue
		}
		if d.Signature != nil && !hmac.Equal(d.Signature, d.sign(keys)) {
			return nil, false, fmt.Errorf("%w: the %s descriptor was altered", idem.ErrDamaged, DescriptorName)
		}
		return keys, i > 0, nil
	}
	return nil, false, fmt.Errorf("%w: the data is encrypted under another key", idem.ErrEncryptionKey)
}

// Rekey adds a data key for all that is written from now on, and encrypts all data keys under master.
func (d *Descriptor) Rekey(keys *crypt.Keyring, master []byte) {
	keys.AddKey()
	d.Keys, d.Signature = keys.Wrap(master), d.sign(keys)
}

func (d *Descriptor) sign(keys *crypt.Keyring) []byte {
	return keys.Sign(fmt.Sprint(d.ID, d.Seed, d.Shards))
}

// NewKeys gives a new store its first data key under master, or none if that is nil.
func (d *Descriptor) NewKeys(master []byte) *crypt.Keyring {
	if d.Keys, d.Signature = nil, nil; master == nil {
		return nil
	}
	keys := new(crypt.Keyring)
	d.Rekey(keys, master)
	return keys
}

type pastRetention struct {
	Retention time.Duration `json:"retention"`
	Until     time.Time     `json:"until"`
}

// SetRetention changes the retention. The former one is kept, since keys that were
// written under a shorter retention limit how far back the store remembers.
func (d *Descriptor) SetRetention(retention time.Duration, now time.Time) {
	former := append(slices.Clone(d.Former), pastRetention{d.Retention, now.UTC()})
	d.Former = nil
	for _, p := range former {
		// An earlier retention matters only if it was shorter than p.
		d.Former = append(slices.DeleteFunc(d.Former, func(q pastRetention) bool { return q.Retention >= p.Retention }), p)
	}
	d.Retention = retention
}

// RemembersSince returns the store time since which no key has expired under these retentions.
func (d *Descriptor) RemembersSince(now time.Time) time.Time {
	bounds := []time.Time{d.Created, d.Copied, now.Add(-d.Retention)}
	for _, p := range d.Former {
		bounds = append(bounds, slices.MinFunc([]time.Time{p.Until, now.Add(-p.Retention)}, time.Time.Compare))
	}
	return slices.MaxFunc(bounds, time.Time.Compare)
}
