package admin

import (
	"slices"

	"github.com/idemkv/idemkv/idem"
)

// A Step is what an operator may see of an idem.StepRecord. It has no value.
type Step struct {
	Name         Name       `json:"name"`
	State        idem.State `json:"state"`
	SafeToRepeat bool       `json:"safeToRepeat,omitzero"`
}

func stepsOf(rec *idem.Record) (shown []Step) {
	steps, _ := rec.Steps.All() // a log that cannot be read refuses every finding about a step
	for _, s := range steps {
		shown = append(shown, Step{Name(s.Name), s.State, s.SafeToRepeat})
	}
	return shown
}

func stepsEnded(rec *idem.Record) (names []Name) {
	for _, step := range stepsOf(rec) {
		if step.State.Settled() {
			names = append(names, step.Name)
		}
	}
	return names
}

// checkStep refuses a finding about one step that Step could not replay, and one about
// a whole record that was probably meant for a step.
func (r *Resolution) checkStep(u *idem.Update, rec *idem.Record) error {
	switch {
	case r.Step == "" && len(stepsOf(rec)) > 0 && u.Kind != idem.Void && !r.AllSteps:
		return invalid("the record has steps, of which %q are unknown; give one as step (the command's --step), and a retry will take the rest; "+
			"or add allSteps (--all-steps) to settle the whole operation, whose remaining steps then never run", rec.Steps.Unknown())
	case r.Step == "":
		return nil
	case r.AllSteps:
		return invalid("give step or allSteps, not both")
	case slices.Contains(stepsEnded(rec), r.Step) && (r.Result == nil || !r.Result.AsGiven):
		return invalid("that step has ended, and the unknown ones are %q; this would replace its value"+asGivenHint, rec.Steps.Unknown())
	case u.Kind == idem.Complete && r.NoResult:
		return invalid("a completed step needs its value in JSON, since later steps may use it; for a step without one, give null")
	case r.Result != nil && u.Result.Type != idem.JSONType && u.Result.Type != FailureType:
		return invalid("a step's result is its value in JSON, and has no HTTP status or other type")
	}
	return nil
}
