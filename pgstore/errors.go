package pgstore

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idemkv/idemkv/idem"
)

// ErrNotDurable is the error of Open for a database that can lose what it has committed.
var ErrNotDurable = errors.New("pgstore: commits are not durable")

var (
	errTimeout       = fmt.Errorf("%w: no connection or no answer from PostgreSQL within Options.Timeout", idem.ErrUnavailable)
	errSilent        = fmt.Errorf("%w: the connection to PostgreSQL went silent", idem.ErrUnavailable)
	errNotReplicated = errors.New("the commit's wait for the synchronous standby was cancelled")
)

// The SQLSTATE codes and classes that the store tells apart.
const (
	connectionException   = "08"
	insufficientResources = "53"
	operatorIntervention  = "57"
	serializationFailure  = "40001"
	deadlockDetected      = "40P01"
	lockNotAvailable      = "55P03"
	readOnlyTransaction   = "25006"
	duplicateStatement    = "42P05"
	unknownStatement      = "26000"
)

// A serverError is an error of PostgreSQL, as pgx and lib/pq report it.
type serverError interface {
	error
	SQLState() string
}

func hasCode(err error, prefixes ...string) bool {
	pgErr, ok := errors.AsType[serverError](err)
	return ok && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(pgErr.SQLState(), prefix) })
}

// isContention reports whether a transaction was rolled back for another one's sake.
func isContention(err error) bool {
	return hasCode(err, serializationFailure, deadlockDetected, lockNotAvailable)
}

// isRejection reports whether the server answered with an error, so that nothing
// was committed. PgBouncer reports a lost server as class 08, which proves nothing.
func isRejection(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.SeverityUnlocalized == "ERROR" && !hasCode(err, connectionException)
}

// unavailable wraps an error of pgx or database/sql in idem.ErrUnavailable. If the
// caller's ctx has ended, it returns ctx's error instead.
func unavailable(ctx context.Context, err error) error {
	switch {
	case err == nil, errors.Is(err, idem.ErrUnavailable):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, context.DeadlineExceeded):
		return errTimeout
	}
	if pgErr, ok := errors.AsType[serverError](err); ok {
		dropQuotes(pgErr)
	}
	if hasCode(err, duplicateStatement, unknownStatement) {
		err = fmt.Errorf("%w; behind PgBouncer, connect with default_query_exec_mode=cache_describe", err)
	}
	return fmt.Errorf("%w: %w", idem.ErrUnavailable, err)
}

// dropQuotes clears the fields that can quote a row, because loggers print them. It goes by
// their names, which pgx and lib/pq share, so that callers keep their driver's type of error.
func dropQuotes(err serverError) {
	fields := reflect.Indirect(reflect.ValueOf(err))
	if fields.Kind() != reflect.Struct {
		return
	}
	for _, name := range []string{"Detail", "Where", "InternalQuery"} {
		if field := fields.FieldByName(name); field.CanSet() {
			field.SetZero()
		}
	}
}
