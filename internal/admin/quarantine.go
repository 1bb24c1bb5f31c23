package admin

import "github.com/idemkv/idemkv/idem"

// This file has what an operator's verbs must know about quarantined records.

// lostItsOperation reports whether damage may have destroyed a record's operation. Callers
// of Do need not give one, so an empty one may also be intact.
func lostItsOperation(rec *idem.Record) bool { return rec.Quarantined && rec.Operation == "" }

// checkQuarantined refuses an outcome that a quarantined record cannot take, or that an
// operator may not have meant.
//
// Every void needs allowRerun, because no record proves that it was open when the damage
// struck. A settled one is known only by its expiry, which an open one can have too.
func checkQuarantined(rec *idem.Record, outcome idem.UpdateKind, allowRerun bool) error {
	const hint = ". Nothing was changed. To void it all the same, add allowRerun (the command's --allow-rerun)"
	nameless := rec.Scope == idem.QuarantineScope
	switch {
	case !rec.Quarantined:
		return nil
	case nameless && outcome != idem.Void: // the store refuses this too, but only after the take-over
		return invalid("this record's name is made up, so it cannot be completed or failed; resolve it under its real scope and key")
	case outcome != idem.Void || allowRerun:
		return nil
	case nameless:
		return invalid("this record's key is lost, so nobody can check what became of it. " +
			"Voiding it lets a retry run again, which can charge someone twice" + hint)
	case !rec.ExpiresAt.IsZero():
		return invalid("this record will expire by itself, so it was completed or failed before the damage, " +
			"unless the service lets indeterminate records expire too. " +
			"Voiding it lets a retry run again, which charges someone twice if it was completed" + hint)
	}
	return invalid("this record is damaged, and no longer shows how far its attempt got. " +
		"Voiding it lets a retry run again, which charges someone twice if the effect happened" + hint)
}
