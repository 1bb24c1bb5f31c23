package pgstore

import (
	"cmp"
	"slices"

	"github.com/jackc/pgx/v5"
)

// A step is one statement of a group's transaction.
type step struct {
	sql  string
	args []any
	scan func(pgx.Rows) error
}

// byIndex has the statements for many writes planned once, as loops over the
// primary key. A plan made while the table was small would read all of it.
var byIndex = step{
	sql: `SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('enable_seqscan', 'off', true),
		set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`,
	scan: func(rows pgx.Rows) error {
		rows.Close()
		return rows.Err()
	},
}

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
	for action, writes := range writes {
		if len(writes) == 0 {
			continue
		}
		// One order for all lanes and replicas keeps them from deadlocking.
		slices.SortFunc(writes, func(a, b *write) int { return cmp.Compare(a.lock, b.lock) })
		st := &s.statements[action]
		sql := st.many
		if len(writes) == 1 {
			sql = st.one
		}
		steps = append(steps, step{sql, st.arguments(s.clock(), writes...), func(rows pgx.Rows) error { return stampApplied(rows, writes...) }})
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
	return step{s.loadWhole, []any{s.clock(), scopes, keys}, func(rows pgx.Rows) error {
		loaded, err := scanRows(rows, ids)
		for i := range loaded {
			reads[i].row = loaded[i]
		}
		return err
	}}
}
