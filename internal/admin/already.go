package admin

import (
	"bytes"
	"encoding/json/jsontext"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// This file judges a resolution whose record has moved on: is that what the resolution
// asks for, or something that its sender must hear of? Nothing here changes a record.

var settledAs = map[idem.UpdateKind]idem.State{idem.Complete: idem.StateCompleted, idem.Fail: idem.StateFailed}

func already(state idem.State, detail string) ItemResult {
	return ItemResult{Status: StatusAlready, State: &state, Detail: detail}
}

func contradicted(state idem.State, detail string) ItemResult {
	return ItemResult{Status: StatusRefused, State: &state, Code: "contradicted", Detail: detail}
}

// attemptTime returns the time in the attempt's ID, which is by the store's own clock.
func (r *Resolution) attemptTime() (time.Time, bool) {
	_, stamp, _ := strings.Cut(r.attempt(), "-")
	micros, err := strconv.ParseInt(stamp, 36, 64)
	return time.UnixMicro(micros), err == nil
}

// judgeMissing is for a key without a record. A void leaves none, but neither does a record that has expired.
func (item *BatchItem) judgeMissing(u *idem.Update, horizon *idem.Horizon) ItemResult {
	lastSeen := item.ListedAt
	if lastSeen.IsZero() {
		lastSeen, _ = item.attemptTime()
	}
	switch {
	case lastSeen.Before(horizon.Since):
		return ItemResult{Status: StatusRefused, State: new(idem.StateFree), Code: "not-found",
			Detail: "the key has no record, and the store does not see back to when it was listed: it was voided, or it was settled and has expired"}
	case u.Kind != idem.Void:
		return contradicted(idem.StateFree, "the key has no record, so a retry runs again: it was voided, or this is another store")
	}
	return already(idem.StateFree, "the key has no record")
}

// judgeDone reports false if the resolution is still to be tried. That refuses it if it is merely stale.
func (item *BatchItem) judgeDone(u *idem.Update, rec *idem.Record) (ItemResult, bool) {
	switch {
	case !rec.State.Settled() && item.attempt() == rec.AttemptID():
		return ItemResult{}, false
	case item.predates(rec):
		detail := "the key was freed and has been used again; its new record is " + rec.State.String()
		if u.Kind == idem.Void {
			return already(rec.State, detail), true
		}
		return contradicted(rec.State, detail+", so the effect may have happened twice"), true
	case item.Step != "":
		return item.judgeStep(u, rec)
	case rec.State.Settled() && rec.State != settledAs[u.Kind]:
		return contradicted(rec.State, "the record was settled the other way: it is "+rec.State.String()+", which is final"), true
	case rec.State.Settled():
		return already(rec.State, describeKeptResult(u, rec)), true
	}
	// A void keeps a record that has a completed step. Only the reason tells that from a finding about its last step.
	voided := u.Kind == idem.Void && rec.State == idem.StateIndeterminate && rec.Resolution.Reason == u.Reason &&
		rec.Steps.HasCompleted() && len(rec.Steps.Unknown()) == 0
	return already(rec.State, ""), voided
}

// predates reports whether rec was surely created after the named attempt, and so is another use of the key.
// Damage can destroy a record's times, and a step of the wall clock makes them unfit to compare.
func (item *BatchItem) predates(rec *idem.Record) bool {
	at, ok := item.attemptTime()
	created := rec.CreatedAt.Truncate(time.Microsecond)
	return ok && !rec.Quarantined && rec.ClockLag == 0 && !created.After(rec.UpdatedAt) && created.After(at) && created.After(item.ListedAt)
}

const otherResult = "it keeps another result than the one given"

// describeKeptResult compares only results that came from a finding. Otherwise a dry run could test guesses at any result.
func describeKeptResult(u *idem.Update, rec *idem.Record) string {
	switch {
	case rec.Resolution.Actor == "":
		return "the service settled it, and it keeps that result"
	case rec.Steps != "": // the finding may have been about a step, after which the service went on
		return "it keeps the result that it has"
	case rec.NoResult && !u.NoResult:
		return "its result was erased, or never stored"
	case rec.NoResult != u.NoResult || !sameResult(rec.Result, u.Result):
		return otherResult
	}
	return ""
}

func (item *BatchItem) judgeStep(u *idem.Update, rec *idem.Record) (ItemResult, bool) {
	steps, err := rec.Steps.All()
	i := slices.IndexFunc(steps, func(s idem.StepRecord) bool { return s.Name == string(item.Step) })
	isLatestFinding := strings.HasSuffix(rec.Resolution.Reason, "[step "+strconv.Quote(string(item.Step))+": "+u.Kind.String()+"]")
	switch {
	case err != nil:
		return ItemResult{}, false
	case i < 0: // a void removes the step, but a mistyped name is missing too
		return already(rec.State, ""), u.Kind == idem.Void && isLatestFinding
	case !steps[i].State.Settled():
		return ItemResult{}, false
	case steps[i].State != settledAs[u.Kind]:
		return contradicted(rec.State, "the step has "+steps[i].State.String()+", which is final"), true
	case u.Kind == idem.Complete && isLatestFinding && !sameJSON(steps[i].Value, u.Result.Body):
		return already(rec.State, otherResult), true
	}
	return already(rec.State, ""), true
}

// sameJSON ignores the spaces and escapes that storing a step's value changes.
func sameJSON(a, b []byte) bool {
	a, errA := jsontext.AppendFormat(nil, a)
	b, errB := jsontext.AppendFormat(nil, b)
	return errA == nil && errB == nil && bytes.Equal(a, b)
}
