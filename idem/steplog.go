package idem

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// A StepLog is what a record knows of its steps; see Step. docs/format.md has its layout.
type StepLog string

// A StepRecord is one step of a StepLog.
type StepRecord struct {
	Name string `json:"name"`
	// State is StateCompleted or StateFailed, or else StateIndeterminate: the step has
	// started, and nobody has said how it ended.
	State State `json:"state"`
	// SafeToRepeat is set if the step was started with that option.
	SafeToRepeat bool `json:"safeToRepeat,omitzero"`
	// Overlapped is set if the step was Concurrent, or ran beside, inside or around another one.
	Overlapped bool `json:"overlapped,omitzero"`
	// Reason is the cause of a failure, if that was a Reason.
	Reason Reason `json:"reason,omitzero"`
	// Value is what the step returned. It is empty if that could not be stored.
	Value json.RawMessage `json:"value,omitzero"`

	encoded []byte // see journal.encode; whoever changes the step must clear it
}

func (s StepRecord) completed() bool          { return s.State == StateCompleted }
func (s StepRecord) unknown() bool            { return !s.State.Settled() }
func (s StepRecord) needsInvestigation() bool { return s.unknown() && !s.SafeToRepeat }

// Limits on steps, in bytes.
const (
	MaxStepNameBytes = 256
	// MaxStepLogBytes is for all the steps of a record together, with their values.
	MaxStepLogBytes = 256 << 10
)

// All returns the steps in the order in which they started. A log that a later
// version of idemkv wrote is ErrNewerFormat.
func (l StepLog) All() ([]StepRecord, error) {
	j, err := l.decode()
	return j.Steps, err
}

// Unknown returns the names of the steps that have started and not ended. They are
// what an Investigator must ask about. A log that All cannot read has none.
func (l StepLog) Unknown() (names []string) {
	if !strings.Contains(string(l), `"indeterminate"`) { // so that a completion seldom has to decode the log
		return nil
	}
	steps, _ := l.All()
	for _, step := range steps {
		if step.unknown() {
			names = append(names, step.Name)
		}
	}
	return names
}

// NeedsInvestigation reports whether a step is unknown and not SafeToRepeat, so that no attempt can go on.
func (l StepLog) NeedsInvestigation() bool {
	steps, err := l.All()
	return err != nil || slices.ContainsFunc(steps, StepRecord.needsInvestigation)
}

// HasCompleted reports whether a step has had its effect, or the log cannot be read.
func (l StepLog) HasCompleted() bool {
	steps, err := l.All()
	return err != nil || slices.ContainsFunc(steps, StepRecord.completed)
}

// A journal is a decoded StepLog.
type journal struct {
	Version int `json:"idemkv.steps"`
	// Resumable says that each attempt that could act had Request.Resume, so no effect is missing from Steps.
	Resumable bool `json:"resumable,omitzero"`
	// Began says that a step has started, even if Steps has forgotten it since.
	Began bool         `json:"began,omitzero"`
	Steps []StepRecord `json:"steps,omitempty"`
}

const (
	stepLogVersion = 1
	stepLogPrefix  = `{"idemkv.steps":`

	emptyLog     StepLog = stepLogPrefix + `1}`
	resumableLog StepLog = stepLogPrefix + `1,"resumable":true}`
)

func (l StepLog) decode() (j journal, err error) {
	if l == "" {
		return journal{Version: stepLogVersion}, nil
	}
	err = json.Unmarshal([]byte(l), &j)
	switch {
	case j.Version > stepLogVersion:
		return journal{}, fmt.Errorf("%w: the record's steps have version %d", ErrNewerFormat, j.Version)
	case err != nil: // not wrapped, since its text can quote a step's value
		return journal{}, fmt.Errorf("idemkv: the record's steps: %w", ErrDamaged)
	}
	return j, nil
}

// encode is json.Marshal, except that it keeps each step's text. Each start and end stores the whole
// log, and encoding the earlier steps again would take a third of the time of a long operation.
func (j *journal) encode() StepLog {
	head, _ := json.Marshal(journal{Version: j.Version, Resumable: j.Resumable, Began: j.Began})
	if len(j.Steps) == 0 {
		return StepLog(head)
	}
	size := len(head) + len(`,"steps":[]`)
	for i := range j.Steps {
		step := &j.Steps[i]
		if step.encoded == nil {
			step.encoded, _ = json.Marshal(step) // its Value is valid JSON
		}
		size += len(step.encoded) + len(",")
	}
	var log strings.Builder
	log.Grow(size)
	log.Write(bytes.TrimSuffix(head, []byte("}")))
	separator := `,"steps":[`
	for i := range j.Steps {
		log.WriteString(separator)
		log.Write(j.Steps[i].encoded)
		separator = ","
	}
	log.WriteString("]}")
	return StepLog(log.String())
}

// orNone returns "" for emptyLog. A record spells "no steps" as "", but an update needs
// emptyLog for that, since its "" leaves the steps alone.
func (l StepLog) orNone() StepLog {
	if l == emptyLog {
		return ""
	}
	return l
}

func (l StepLog) hasSteps() bool {
	if l == "" || l == resumableLog {
		return false
	}
	steps, err := l.All()
	return err != nil || len(steps) > 0
}

// notResumable returns the log of a record on which something may have acted outside a step.
func (l StepLog) notResumable() StepLog {
	j, err := l.decode()
	if err != nil {
		return l
	}
	j.Resumable = false
	return j.encode()
}

func (j *journal) find(name string) *StepRecord {
	if i := slices.IndexFunc(j.Steps, func(s StepRecord) bool { return s.Name == name }); i >= 0 {
		return &j.Steps[i]
	}
	return nil
}

func (j *journal) remove(name string) {
	j.Steps = slices.DeleteFunc(j.Steps, func(s StepRecord) bool { return s.Name == name })
}

// mayLackSteps reports whether steps may have run that the record no longer shows.
func (r *Record) mayLackSteps() bool { return r.Restored || r.Quarantined }

// canResume reports whether a retry can go on from the record's steps without running an effect twice.
func (r *Record) canResume(req *Request) bool {
	j, complete := r.journal()
	return complete && (j.Began || !req.OnlyAfterStep) && req.Operation == r.Operation &&
		!slices.ContainsFunc(j.Steps, StepRecord.needsInvestigation)
}

// journal decodes the record's steps, and reports whether they show all its effects. That is
// false if they cannot be read.
func (r *Record) journal() (j journal, complete bool) {
	j, _ = r.Steps.decode()
	return j, j.Resumable && !r.mayLackSteps()
}

// afterVoid returns the log without its unknown steps, and whether the key must stay. A
// completed step did have an effect, and would run again if the key were freed.
func (l StepLog) afterVoid() (rest StepLog, keepsKey bool) {
	j, err := l.decode()
	if err != nil || !slices.ContainsFunc(j.Steps, StepRecord.completed) {
		return l, err != nil
	}
	j.Steps = slices.DeleteFunc(j.Steps, StepRecord.unknown)
	return j.encode(), true
}

// withFinding returns rec's steps after an investigator's Complete, Fail or Void for u.Step.
func withFinding(rec *Record, u *Update) (StepLog, error) {
	j, err := rec.Steps.decode()
	if err != nil {
		return "", err
	}
	step := j.find(u.Step)
	if step == nil && rec.mayLackSteps() && u.Kind != Void && checkStepName(u.Step) == nil {
		j.Steps = append(j.Steps, StepRecord{Name: u.Step, State: StateIndeterminate})
		step = j.find(u.Step)
	}
	switch {
	case step == nil:
		return "", fmt.Errorf("%w: no step %.256q has started; the unknown ones are %q", ErrInvalid, u.Step, rec.Steps.Unknown())
	case step.State.Settled() && step.State != u.Kind.leadsTo(): // its value can be corrected
		return "", fmt.Errorf("%w: step %q has already %s", ErrInvalid, u.Step, step.State)
	case u.Kind == Void:
		j.remove(u.Step)
	case u.Kind == Fail && len(u.Result.Body) == 0:
		step.State = StateFailed
	default:
		if err := step.end(u.Kind, u.Result); err != nil {
			return "", fmt.Errorf("%w: the result of step %q must be its value in JSON: %w", ErrInvalid, u.Step, err)
		}
	}
	log := j.encode()
	if len(log) > MaxStepLogBytes {
		return "", tooLarge("the log of steps", len(log), MaxStepLogBytes)
	}
	return log, nil
}

var errWholeOperation = fmt.Errorf("%w: this would settle the whole operation, whose remaining steps would never run; "+
	"set Update.AllSteps if you mean that, or in an Investigator name one step in Update.Step", ErrInvalid)

var errLostSteps = fmt.Errorf("%w: the record may lack steps that ran, since it was restored or an attempt lacked Resume; "+
	"set Update.AllSteps (the command's --all-steps) if you have checked every step of the operation", ErrInvalid)

func (u *Update) needsAllSteps() bool {
	return u.Kind.leadsTo().Settled() && u.Step == "" && !u.AllSteps
}

// end settles the step with a result in one of DoValue's forms.
func (s *StepRecord) end(kind UpdateKind, res Result) error {
	stored, err := decodeValue[json.RawMessage](res)
	s.State, s.Reason, s.Value, s.encoded = kind.leadsTo(), stored.Reason, stored.Value, nil
	return err
}

func checkStepName(name string) error {
	switch {
	case len(name) > MaxStepNameBytes:
		return tooLarge("a step's name", len(name), MaxStepNameBytes)
	case name == "" || !utf8.ValidString(name):
		return fmt.Errorf("%w: a step's name must be UTF-8, and not empty", ErrInvalid)
	}
	return nil
}
