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

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

const (
	firstCandidates = 1024
	candidateGrowth = 16
	barePage        = 512
	// resultsPage is small because each result can have megabytes.
	resultsPage = 32
)

// Search asks for the keys that match in one snapshot, and reads their rows page by page.
// It asks for more keys only if the caller wants more. The last answer is not cut short,
// so it has every record that matched throughout. It holds no connection while it yields.
func (db *database) Search(ctx context.Context, q idem.Query) iter.Seq2[*driver.Row, error] {
	sql, pageSize := db.loadWhole, resultsPage
	if !q.WithResults {
		sql, pageSize = db.names.Replace(loadSQL(withoutPayload)), barePage
	}
	return func(yield func(*driver.Row, error) bool) {
		seen := make(map[driver.ID]bool)
		for limit, isAll := min(cmp.Or(q.Limit, firstCandidates), firstCandidates), false; !isAll; limit *= candidateGrowth {
			ids, err := db.candidates(ctx, &q, limit)
			if err != nil {
				yield(nil, err)
				return
			}
			isAll = len(ids) < limit
			for page := range slices.Chunk(slices.DeleteFunc(ids, func(id driver.ID) bool { return seen[id] }), pageSize) {
				rows := make([]*driver.Row, len(page))
				for i, id := range page {
					rows[i], seen[id] = driver.RowFor(id), true
				}
				err := db.searchWith(ctx, db.loading(sql, rows).step())
				for _, row := range rows {
					if !yield(row, err) || err != nil {
						return
					}
				}
			}
		}
	}
}

// searchWith runs steps that only read. They may take longer than Options.Timeout,
// and are repeated once if their connection goes silent.
func (db *database) searchWith(ctx context.Context, steps ...step) error {
	try := func() error {
		l := db.link.Load()
		return l.run(ctx, func(ctx context.Context) error { return db.send(ctx, l.searches, steps...) })
	}
	err := try()
	if errors.Is(err, errSilent) {
		err = try()
	}
	return unavailable(ctx, err)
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
func (db *database) candidates(ctx context.Context, q *idem.Query, limit int) ([]driver.ID, error) {
	conditions, args := []string{isLive}, []any{db.clock(), limit}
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
	var ids []driver.ID
	err := db.searchWith(ctx, customPlan, step{db.names.Replace(sql), args, func(rows pgx.Rows) (err error) {
		ids, err = pgx.CollectRows(rows, func(r pgx.CollectableRow) (driver.ID, error) {
			var scope, key []byte
			err := r.Scan(&scope, &key)
			return driver.ID{Scope: string(scope), Key: string(key)}, err
		})
		return err
	}})
	return ids, err
}
