package bulk

import (
	"encoding/base32"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"strings"
	"time"

	"github.com/idemkv/idemkv/internal/admin"
)

// names are what identifies a record to the store, or to someone who asks the provider about it.
type names [len(nameColumns)]string

var nameColumns = [...]string{colScope, colKey, colAttempt, colReference, colRequestID}

// The positions in names.
const (
	atScope = iota
	atKey
	atAttempt
	atReference
	atRequestID
)

// forProvider leaves out the attempt, by which nobody can look a payment up.
func (n names) forProvider() names {
	n[atAttempt] = ""
	return n
}

func namesOf(rec *admin.Record) names {
	n := names{string(rec.Scope), string(rec.Key), rec.Attempt, string(rec.Reference)}
	if len(rec.RequestIDs) > 0 {
		n[atRequestID] = string(rec.RequestIDs[len(rec.RequestIDs)-1])
	}
	return n
}

// A rowID is what the id column holds. Its text is idPrefix, and then in base 32: the time
// in milliseconds, each name after its length, and the CRC-32 of all that.
type rowID struct {
	names    names
	listedAt time.Time
}

// idPrefix has the layout's version. It also keeps an id from looking like a number.
const idPrefix = "id1"

const timeBytes = 8

// Base 32 has no punctuation, and survives a change of case.
var idEncoding = base32.StdEncoding.WithPadding(base32.NoPadding)

func (id rowID) String() string {
	data := binary.BigEndian.AppendUint64(nil, uint64(id.listedAt.UnixMilli()))
	for _, name := range id.names {
		data = append(binary.AppendUvarint(data, uint64(len(name))), name...)
	}
	data = binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
	return idPrefix + strings.ToLower(idEncoding.EncodeToString(data))
}

var (
	errNoID      = errors.New("the id is missing; only the id from `idemkv unresolved --format` says for sure which record is meant")
	errDamagedID = errors.New("the id was changed or cut short, perhaps by filling down; copy the whole row from the export again")
)

func parseID(text string) (id rowID, err error) {
	if text = strings.ToLower(bare(text)); text == "" {
		return rowID{}, errNoID
	}
	data, err := idEncoding.DecodeString(strings.ToUpper(strings.TrimPrefix(text, idPrefix)))
	if err != nil || len(data) < timeBytes {
		return rowID{}, errDamagedID
	}
	id.listedAt, data = time.UnixMilli(int64(binary.BigEndian.Uint64(data))).UTC(), data[timeBytes:]
	for i := range id.names {
		size, n := binary.Uvarint(data)
		if n <= 0 || size > uint64(len(data)-n) {
			return rowID{}, errDamagedID
		}
		id.names[i], data = string(data[n:][:size]), data[n:][size:]
	}
	if id.String() != text { // which checks the prefix and the checksum
		return rowID{}, errDamagedID
	}
	return id, nil
}

func (id rowID) identity() admin.Identity {
	return admin.Identity{Scope: admin.Name(id.names[atScope]), Key: admin.Name(id.names[atKey])}
}
