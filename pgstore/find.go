package pgstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/idem"
)

// Indeterminate implements idem.Finder. It reads an index of the open records.
func (s *Store) Indeterminate(ctx context.Context) iter.Seq2[idem.Record, error] {
	return s.Find(ctx, idem.Query{State: idem.StateIndeterminate, WithResults: true})
}

// Find implements idem.Finder. It holds no connection while the loop's body runs,
// and goes on after a failover. A lookup uses indexes; a listing of settled records
// reads the table. To yield no record twice, Find keeps the keys that it has seen.
func (s *Store) Find(ctx context.Context, q idem.Query) iter.Seq2[idem.Record, error] {
	return func(yield func(idem.Record, error) bool) {
		if err := s.search(ctx, &q, yield); err != nil {
			yield(idem.Record{}, err)
		}
	}
}

const (
	firstCandidates = 1024
	candidateGrowth = 16
	barePage        = 512
	// resultsPage is small because each result can have megabytes.
	resultsPage = 32
)

// search asks for the keys that match in one snapshot, and reads their records
// page by page. It asks for more keys only if the caller wants more. The last
// answer is not cut short, so it has every record that matched throughout.
func (s *Store) search(ctx context.Context, q *idem.Query, yield func(idem.Record, error) bool) error {
	if err := q.Check(); err != nil {
		return err
	}
	sql, pageSize := s.loadWhole, resultsPage
	if !q.WithResults {
		sql, pageSize = s.names.Replace(loadSQL(withoutPayload)), barePage
	}
	seen, yielded := make(map[identity]bool), 0
	for limit := min(cmp.Or(q.Limit, firstCandidates), firstCandidates); ; limit *= candidateGrowth {
		ids, err := s.candidates(ctx, q, limit)
		if err != nil {
			return err
		}
		isAll := len(ids) < limit
		for page := range slices.Chunk(slices.DeleteFunc(ids, func(id identity) bool { return seen[id] }), pageSize) {
			var rows []row
			if err := s.searchWith(ctx, s.loadStep(sql, &rows, page...)); err != nil {
				return err
			}
			for i := range rows {
				if err := cmp.Or(s.usable(ctx), rows[i].check()); err != nil {
					return err
				}
				seen[page[i]] = true
				if rec, ok := q.Select(&rows[i].Stored, rows[i].seenAt); ok {
					if yielded++; !yield(rec, nil) || yielded == q.Limit {
						return nil
					}
				}
			}
		}
		if isAll {
			return nil
		}
	}
}

// searchWith runs steps that only read. They may take longer than Options.Timeout,
// and are repeated once if their connection goes silent.
func (s *Store) searchWith(ctx context.Context, steps ...step) error {
	untilClose, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	try := func() error {
		l := s.link.Load()
		return l.run(untilClose, func(ctx context.Context) error { return s.send(ctx, l.searches, steps...) })
	}
	err := try()
	if errors.Is(err, errSilent) {
		err = try()
	}
	return cmp.Or(s.usable(ctx), unavailable(ctx, err))
}

// customPlan has a search planned for its own values.
var customPlan = command(`SELECT set_config('plan_cache_mode', 'force_custom_plan', true)`)

// These conditions on a row serve searches and Stats.
const (
	isLive          = "coalesce(expires_at > {now}, true)"
	isInFlight      = "lease_until > {now}"
	isIndeterminate = "lease_until <= {now}"
)

// candidates narrows a search. Query.Select has the last word on each record.
func (s *Store) candidates(ctx context.Context, q *idem.Query, limit int) ([]identity, error) {
	if err := s.usable(ctx); err != nil {
		return nil, err
	}
	conditions, args := []string{isLive}, []any{s.clock(), limit}
	add := func(wanted bool, condition string, value any) {
		if wanted {
			args = append(args, value)
			conditions = append(conditions, strings.ReplaceAll(condition, "?", fmt.Sprintf("$%d", len(args))))
		}
	}
	add(q.Reference != "", "reference = ?::bytea", []byte(q.Reference))
	add(q.RequestID != "", "(request_id = ?::bytea OR later_request_ids @> ARRAY[?::bytea])", []byte(q.RequestID))
	add(q.Scope != "", "scope = ?::bytea", []byte(q.Scope))
	add(q.Key != "", "key = ?::bytea", []byte(q.Key))
	// The database cuts nanoseconds off, so both bounds are inclusive here.
	add(!q.Since.IsZero(), "created_at >= ?::timestamptz", q.Since)
	add(!q.Until.IsZero(), "created_at <= ?::timestamptz", q.Until)
	add(q.State.Settled(), "state = ?::smallint", int16(q.State))

	// Open and settled records have indexes of their own. The order gets a plain index
	// scan, which unlike a bitmap scan learns to skip the entries of finished attempts.
	matching := "(SELECT scope, key FROM {records} WHERE " + strings.Join(conditions, " AND ") + " AND "
	open := func(condition string) string { return matching + condition + " ORDER BY lease_until LIMIT $2::bigint)" }
	sql := matching + "lease_until IS NULL LIMIT $2::bigint)"
	switch q.State {
	case idem.StateInFlight:
		sql = open(isInFlight)
	case idem.StateIndeterminate:
		// At random, so that a reconciler with time for only a part does not always get the same.
		sql = "SELECT * FROM " + matching + isIndeterminate + " ORDER BY lease_until) open ORDER BY random() LIMIT $2::bigint"
	case idem.StateFree:
		sql = open("lease_until IS NOT NULL") + " UNION ALL " + sql
	}
	var ids []identity
	err := s.searchWith(ctx, customPlan, step{s.names.Replace(sql), args, func(rows pgx.Rows) (err error) {
		ids, err = pgx.CollectRows(rows, func(r pgx.CollectableRow) (identity, error) {
			var scope, key []byte
			err := r.Scan(&scope, &key)
			return identity{string(scope), string(key)}, err
		})
		return err
	}})
	return ids, err
}
