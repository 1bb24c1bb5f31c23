package mongostore

import (
	"fmt"
	"math"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A document is a record as MongoDB holds it. All text is binary, so that it need not be UTF-8
// and no collation applies. Times are microseconds since 1970, because a BSON date has only
// milliseconds. A settled record also has the date "written", which the server sets.
type document struct {
	ID          documentID    `bson:"_id"`
	Revision    int64         `bson:"revision"`
	State       int32         `bson:"state"`
	Operation   []byte        `bson:"operation,omitempty"`
	Fingerprint []byte        `bson:"fingerprint"`
	Fence       []byte        `bson:"fence"`
	Attempt     int64         `bson:"attempt"`
	Lease       time.Duration `bson:"lease"`
	Retention   time.Duration `bson:"retention"`
	RequestIDs  [][]byte      `bson:"requestIDs,omitempty"`
	Reference   []byte        `bson:"reference,omitempty"`
	Created     int64         `bson:"created"`
	Updated     int64         `bson:"updated"`
	LeaseUntil  *int64        `bson:"leaseUntil,omitempty"`
	Expires     *int64        `bson:"expires,omitempty"`
	Checkpoint  []byte        `bson:"checkpoint,omitempty"`
	NoResult    bool          `bson:"noResult,omitempty"`
	ResultType  []byte        `bson:"resultType,omitempty"`
	Result      []byte        `bson:"result,omitempty"`
}

// A documentID has the key first, so that the index on _id finds a key in all scopes.
type documentID struct {
	Key   []byte `bson:"key"`
	Scope []byte `bson:"scope"`
}

func documentIDOf(id driver.ID) documentID { return documentID{[]byte(id.Key), []byte(id.Scope)} }

func (id documentID) driverID() driver.ID {
	return driver.ID{Scope: string(id.Scope), Key: string(id.Key)}
}

// idIn decodes nothing but a document's _id.
func idIn(raw bson.Raw) (documentID, error) {
	var id documentID
	if raw.Lookup("_id").Unmarshal(&id) != nil {
		return id, errImpossibleDocument
	}
	return id, nil
}

// never is the expiry of a settled record without one. It keeps every such record in that index.
const never = math.MaxInt64

func encode(r *driver.Row) (bson.Raw, error) {
	d := document{
		ID: documentIDOf(r.ID()), Revision: r.Revision, State: int32(r.State),
		Operation: []byte(r.Operation), Fingerprint: r.Fingerprint[:], Fence: r.Fence[:],
		Attempt: int64(r.Attempt), Lease: r.Lease, Retention: r.Retention, Reference: []byte(r.Reference),
		Created: r.CreatedAt.UnixMicro(), Updated: r.UpdatedAt.UnixMicro(),
		Checkpoint: r.PackCheckpoint(), NoResult: r.NoResult, ResultType: []byte(r.Result.Type), Result: r.Result.Body,
	}
	for _, id := range r.RequestIDs {
		d.RequestIDs = append(d.RequestIDs, []byte(id))
	}
	if !r.State.Settled() {
		d.LeaseUntil = new(r.LeaseUntil.UnixMicro())
	}
	if !r.ExpiresAt.IsZero() {
		d.Expires = new(r.ExpiresAt.UnixMicro())
	} else if r.State.Settled() {
		d.Expires = new(int64(never))
	}
	return bson.Marshal(&d)
}

var errImpossibleDocument = fmt.Errorf("%w: %w: a document is not a record of this store", idem.ErrUnavailable, idem.ErrDamaged)

// decode fills in a row that has its scope and key.
func decode(raw bson.Raw, r *driver.Row) {
	var d document
	if bson.Unmarshal(raw, &d) != nil || d.Revision == 0 || d.State < int32(idem.StateInFlight) || d.State > int32(idem.StateIndeterminate) ||
		len(d.Fingerprint) != len(r.Fingerprint) || len(d.Fence) != len(r.Fence) {
		r.Err = errImpossibleDocument
		return
	}
	r.Record = idem.Record{
		Scope: r.Scope, Key: r.Key, Operation: string(d.Operation), Fingerprint: idem.Fingerprint(d.Fingerprint), State: idem.State(d.State),
		NoResult: d.NoResult, Result: idem.Result{Type: string(d.ResultType), Body: d.Result},
		Reference: string(d.Reference), Attempt: int(d.Attempt),
		CreatedAt: time.UnixMicro(d.Created), UpdatedAt: time.UnixMicro(d.Updated), LeaseUntil: deadlineOf(d.LeaseUntil), ExpiresAt: deadlineOf(d.Expires),
	}
	for _, id := range d.RequestIDs {
		r.RequestIDs = append(r.RequestIDs, string(id))
	}
	r.UnpackCheckpoint(d.Checkpoint)
	r.Revision, r.Fence, r.Lease, r.Retention = d.Revision, idem.Fence(d.Fence), d.Lease, d.Retention
}

func deadlineOf(micros *int64) time.Time {
	if micros == nil || *micros == never {
		return time.Time{}
	}
	return time.UnixMicro(*micros)
}
