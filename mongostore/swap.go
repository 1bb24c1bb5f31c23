package mongostore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// A group of swaps becomes one insert command and a few update commands, all unordered. MongoDB
// answers each with a total and with the statements that failed. To learn which swaps applied,
// the store words each statement so that a miss is a failure:
//
//   - An insert fails with a duplicate key if the key has a record.
//   - An update is an upsert, so it tries to insert if the revision has changed. That fails too,
//     even if the record is gone, because it sets a field that cannot exist.
//   - A delete cannot be made to fail, so it gets a command of its own.
//
// The commands are not retryable writes, which cost the server a further write each. Package
// driver repeats an update that is in doubt, and undoes such a claim.

const (
	// idIndex spares the server a choice between the index on _id and that on its hash.
	idIndex = "_id_"
	// maxCommandBytes stays clear of the 16 MiB that a command can have. A larger statement goes alone.
	maxCommandBytes = 8 << 20
	// maxUpdates spreads a group's updates over the server's threads, since it runs a command's
	// statements one after the other. Commits then come in bursts, which cost less to replicate.
	maxUpdates = 16
	// maxCommands is how many commands of one group run at once.
	maxCommands = 16
)

// A verb is a kind of write command.
type verb struct {
	name, list    string
	maxStatements int
}

var (
	insertVerb = verb{"insert", "documents", maxGroup}
	updateVerb = verb{"update", "updates", maxUpdates}
	deleteVerb = verb{"delete", "deletes", 1}
)

// A command has a statement for each of its swaps.
type command struct {
	verb       verb
	swaps      []*driver.Swap
	statements []bson.Raw
	bytes      int
}

// Swap stamps the swaps first, since the documents need their times, and clears Applied
// unless the server confirms the write.
func (b *backend) Swap(ctx context.Context, swaps []*driver.Swap) error {
	now, err := b.now(ctx)
	if err != nil {
		return &driver.Failure{Err: err, NotWritten: true}
	}
	var commands []*command
	filling := map[verb]*command{}
	for _, w := range swaps {
		if !w.Fits(w.Old.Revision, now) { // the record has expired; the server compares the revision
			continue
		}
		w.Stamp(now)
		w.Applied = false
		verb, statement, err := statementOf(w)
		if err != nil {
			return unavailable(ctx, err)
		}
		c := filling[verb]
		if c == nil || len(c.swaps) == verb.maxStatements || c.bytes+len(statement) > maxCommandBytes {
			c = &command{verb: verb}
			commands, filling[verb] = append(commands, c), c
		}
		c.swaps, c.statements, c.bytes = append(c.swaps, w), append(c.statements, statement), c.bytes+len(statement)
	}
	err = b.within(ctx, func(ctx context.Context) error {
		var running errgroup.Group
		running.SetLimit(maxCommands)
		for _, c := range commands {
			running.Go(func() error { return b.send(ctx, c) })
		}
		return running.Wait()
	})
	if failure, ok := errors.AsType[*driver.Failure](err); ok && len(commands) > 1 {
		failure.NotWritten = false // it speaks for one command only
	}
	return err
}

type revisionFilter struct {
	ID       documentID `bson:"_id"`
	Revision int64      `bson:"revision"`
}

type updateStatement struct {
	Filter revisionFilter `bson:"q"`
	Change change         `bson:"u"`
	Upsert bool           `bson:"upsert"`
	Hint   string         `bson:"hint"`
}

type change struct {
	Set         bson.D `bson:"$set"`
	Unset       bson.D `bson:"$unset,omitempty"`
	CurrentDate bson.D `bson:"$currentDate,omitempty"`
	SetOnInsert bson.D `bson:"$setOnInsert,omitempty"`
}

var (
	writtenField    = bson.D{{Key: "written", Value: true}}
	impossibleField = bson.D{{Key: "_id.key.miss", Value: true}} // _id.key is not a document
)

func statementOf(w *driver.Swap) (verb, bson.Raw, error) {
	filter, isNew := revisionFilter{documentIDOf(w.New.ID()), w.Old.Revision}, w.Old.Revision == 0
	if w.New.State == idem.StateFree {
		statement, err := bson.Marshal(bson.M{"q": filter, "limit": 1})
		return deleteVerb, statement, err
	}
	next, err := encode(&w.New)
	if err != nil || isNew && !w.New.State.Settled() {
		return insertVerb, next, err
	}

	// A record that is imported as settled takes this way too, since an insert cannot set "written".
	update, old := updateStatement{Filter: filter, Upsert: true, Hint: idIndex}, bson.Raw(nil)
	if !isNew {
		if old, err = encode(w.Old); err != nil {
			return updateVerb, nil, err
		}
		update.Change.SetOnInsert = impossibleField
	}
	update.Change.Set, update.Change.Unset = difference(old, next)
	if w.New.State.Settled() {
		update.Change.CurrentDate = writtenField
	} else if w.Old.State.Settled() {
		update.Change.Unset = append(update.Change.Unset, writtenField...)
	}
	statement, err := bson.Marshal(&update)
	return updateVerb, statement, err
}

// difference returns the fields that turn one document from encode, or none, into another.
func difference(old, next bson.Raw) (set, unset bson.D) {
	before, _ := old.Elements() // fails only for nil, which has none
	after, _ := next.Elements()
	for _, field := range after[1:] { // the first is _id
		if value := field.Value(); !bytes.Equal(value.Value, old.Lookup(field.Key()).Value) {
			set = append(set, bson.E{Key: field.Key(), Value: value})
		}
	}
	for _, field := range before {
		if next.Lookup(field.Key()).IsZero() {
			unset = append(unset, bson.E{Key: field.Key(), Value: true})
		}
	}
	return set, unset
}

var errMiscounted = fmt.Errorf("%w: MongoDB's count of the writes does not match their errors", idem.ErrUnavailable)

// send runs a command, and sets Applied for the swaps that a majority has.
func (b *backend) send(ctx context.Context, c *command) error {
	concern := b.opts.acknowledge
	reply, err := b.db.RunCommand(ctx, bson.D{
		{Key: c.verb.name, Value: b.records.Name()}, {Key: c.verb.list, Value: c.statements}, {Key: "ordered", Value: false},
		{Key: "collectionUUID", Value: b.uuid}, {Key: "writeConcern", Value: bson.M{"w": concern.W, "j": *concern.Journal}},
	}).Raw()
	exception, isAnswer := errors.AsType[mongo.WriteException](err)
	if err != nil && (!isAnswer || exception.WriteConcernError != nil) {
		b.noteDoubt(ctx, c.swaps...)
		return err
	} else if isAnswer {
		reply, err = exception.Raw, nil
	}

	failed := make(map[int]bool, len(exception.WriteErrors))
	for _, failure := range exception.WriteErrors {
		if failed[failure.Index] = true; failure.Code != duplicateKey && failure.Code != pathNotViable {
			b.noteDoubt(ctx, c.swaps[failure.Index]) // mongos reports a lost shard in this way
			err = failure
		}
	}
	switch written, ok := reply.Lookup("n").AsInt64OK(); {
	case ok && written == 0 && c.verb == deleteVerb:
		return err
	case !ok || int(written) != len(c.swaps)-len(failed):
		b.noteDoubt(ctx, c.swaps...)
		return errMiscounted
	}
	for i, w := range c.swaps {
		w.Applied = !failed[i]
	}
	return err
}

// A doubt is a swap that the server may still be working on, until its maxTimeMS has passed.
type doubt struct {
	revision int64
	until    time.Time
}

// transitAllowance is how long a command is taken to be on its way, before maxTimeMS counts.
// A claim that arrives later still is not undone, and becomes indeterminate.
const transitAllowance = time.Second

func (b *backend) noteDoubt(ctx context.Context, swaps ...*driver.Swap) {
	deadline, _ := ctx.Deadline()
	for _, w := range swaps {
		id, d := w.New.ID(), &doubt{w.New.Revision, deadline.Add(transitAllowance)}
		b.doubts.Store(id, d)
		time.AfterFunc(time.Until(d.until), func() { b.doubts.CompareAndDelete(id, d) })
	}
}

// Quiesce returns once the key's swap in doubt has arrived, or has run out of time.
func (b *backend) Quiesce(ctx context.Context, id driver.ID) error {
	noted, ok := b.doubts.Load(id)
	if !ok {
		return nil
	}
	d, row := noted.(*doubt), driver.RowFor(id)
	err := b.within(ctx, func(ctx context.Context) error { return b.read(ctx, b.records, []*driver.Row{row}, withoutResult) })
	if err == nil && row.Revision != d.revision && !ctxwait.Sleep(ctx, time.Until(d.until)) {
		return ctx.Err()
	}
	return err
}
