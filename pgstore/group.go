package pgstore

import (
	"cmp"
	"slices"

	"github.com/jackc/pgx/v5"
)

// byIndex has the statements for many writes planned once, as loops over the
// primary key. A plan made while the table was small would read all of it.
var byIndex = command(`SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('enable_seqscan', 'off', true),
	set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`)

// stepsOf returns a statement for each action in a group, and one for its reads.
func (s *Store) stepsOf(group []*job) (steps []step) {
	var writes [actions][]*write
	var reads []*job
	for _, j := range group {
		if j.write == nil {
			reads = append(reads, j)
		} else {
			writes[j.write.action] = append(writes[j.write.action], j.write)
		}
	}
	if len(group) > 1 {
		steps = append(steps, byIndex)
	}
	if s.prefersLZ4 && slices.ContainsFunc(group, (*job).isLarge) {
		steps = append(steps, withLZ4)
	}
	for _, writes := range writes {
		if len(writes) == 0 {
			continue
		}
		// One order for all lanes and replicas keeps them from deadlocking.
		slices.SortFunc(writes, func(a, b *write) int { return cmp.Compare(a.lock, b.lock) })
		form := several
		if len(writes) == 1 {
			form = single
		}
		steps = append(steps, s.writeStep(form, writes...))
	}
	if slices.ContainsFunc(reads, (*job).confirms) {
		steps = append(steps, s.confirmStep(reads))
	}
	if len(reads) > 0 {
		steps = append(steps, s.readStep(reads))
	}
	return steps
}

func (s *Store) readStep(reads []*job) step {
	ids := make([]identity, len(reads))
	for i, j := range reads {
		ids[i] = j.id
	}
	scopes, keys := identityArrays(ids)
	sql, args := s.loadWhole, []any{s.clock(), scopes, keys}
	if len(ids) == 1 {
		sql, args[1], args[2] = s.loadOne, scopes[0], keys[0]
	}
	return step{sql, args, func(rows pgx.Rows) error {
		loaded, err := scanRows(rows, ids)
		for i := range loaded {
			reads[i].row = loaded[i]
		}
		return err
	}}
}
