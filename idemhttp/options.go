package idemhttp

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// Defaults of Options. Transport shares DefaultMaxBodyBytes.
const (
	DefaultWait           = frontend.DefaultWait
	DefaultReconcileAfter = idem.DefaultQuietPeriod
	DefaultMaxRunTime     = frontend.DefaultMaxRunTime
	DefaultMaxBodyBytes   = 32 << 20
	// DefaultMaxResponseBytes leaves room for headers within a store's default limit.
	DefaultMaxResponseBytes = idem.DefaultMaxResultBytes - 64<<10
)

// maxMaxBodyBytes keeps offsets into a body within 32 bits.
const maxMaxBodyBytes = 1 << 30

var defaultMethods = []string{http.MethodPost, http.MethodPatch}

// Options configures New and NewLookup. Only Scope is required. Routes that need
// different options each get their own middleware, on the same store.
type Options struct {
	// Scope returns the authenticated principal that owns the request's key, such as
	// a merchant's ID; never a token that rotates. An empty scope gets 403.
	// A framework's adapter takes the scope as an argument instead.
	Scope func(*http.Request) string

	// Methods are those that the middleware guards. The default is POST and PATCH.
	Methods []string
	// RequireKey answers 400 to a request without a key, which otherwise passes through.
	RequireKey bool
	// KeyOnly lets the key alone decide: a retry gets the first response whatever its
	// body or route. By default a different request with the same key gets 422.
	KeyOnly bool
	// FingerprintHeaders are request headers that change what a request means, such
	// as an API version. By default only Content-Type and Content-Encoding count.
	FingerprintHeaders []string
	// IgnoreFields are fields of the query, a form or JSON that may change on a retry, such as
	// "sent_at". Case counts. In JSON, "meta.sent_at" is a member of the object meta, or of
	// each object in the array meta. The handler still gets them.
	IgnoreFields []string
	// FingerprintBody returns what is compared in place of the body and its Content-Type and
	// Content-Encoding: as JSON if it is JSON, and otherwise as bytes. It must return all
	// that tells two operations apart, and the same on every replica. After an error the
	// whole body is compared. It gets body without IgnoreFields, and reads it as an Extractor does.
	FingerprintBody func(r *http.Request, body []byte) ([]byte, error)

	// Key reads the key from elsewhere than the Idempotency-Key header.
	Key Extractor
	// Reference reads a business reference, such as an order number, which is stored
	// with the claim and can be looked up.
	Reference Extractor
	// RequestID returns the request's name in your logs. The default is the
	// X-Request-Id of the response or else of the request. An ID that is empty, over
	// 256 bytes or not printable ASCII is replaced with a random one.
	RequestID func(*http.Request) string

	// Wait is how long a duplicate waits for the first request before it gets 409.
	// The default is 5 seconds; a negative value answers at once.
	Wait time.Duration
	// MaxRunTime ends the context of a handler or reconciler, which neither a
	// disconnect nor an outer deadline does. The default is 5 minutes.
	MaxRunTime time.Duration
	// Retention and Lease replace the store's, which default to 24 hours and 30 seconds.
	Retention, Lease time.Duration
	// MaxBodyBytes limits a guarded request's body. The default is 32 MiB, and the limit 1 GiB.
	MaxBodyBytes int64
	// MaxResponseBytes limits the body that is held back and stored. A longer one is
	// streamed to the first caller, and retries get 410. The default is just under
	// 4 MiB. Raise it together with the store's MaxResultBytes.
	MaxResponseBytes int
	// Budget limits the memory for the bodies and replays of concurrent requests. Past it
	// they get 503. The default is DefaultBudget, which the whole process shares.
	Budget *Budget

	// Outcome says what a status means for the key. The default is DefaultOutcome.
	// Anything but Complete, Fail, Release and Void leaves the outcome unknown.
	Outcome func(status int) idem.UpdateKind
	// Reconcile is run by a retry that finds the outcome unknown. After Complete or
	// Fail the retry gets that result, and after Void it runs the handler.
	Reconcile idem.Investigator
	// ReconcileAfter is how long an outcome must have been unknown before a retry runs
	// Reconcile. A request that timed out can still reach the bank, and a prompt "not
	// found" there would charge twice. The default is 30 seconds; a negative value is none.
	ReconcileAfter time.Duration
	// SafeToRerun lets a retry that finds the outcome unknown run the handler again.
	// Set it only if the handler's effects deduplicate by themselves.
	SafeToRerun bool
	// Resume says that a handler which uses idem.Step has each of its effects in one. Once a step has started,
	// a retry that finds the outcome unknown runs that handler again, and it skips the steps that have ended.
	Resume bool

	// ProblemTypeBase is the address of your own page about the error codes, such as
	// "https://docs.example.com/errors#". A problem's type is this followed by its code.
	// By default problems have no type.
	ProblemTypeBase string
	// WriteProblem replaces the rendering of errors. Retry-After is already set.
	WriteProblem func(http.ResponseWriter, *http.Request, Problem)
	// Logger is told why a request got 500 or 503, or an outcome was not stored or not
	// reconciled. It is given no key, payload or result. By default nothing is printed.
	Logger *slog.Logger
}

// An Extractor reads a value from a request, or returns "" if there is none. It can
// read body, which it must not change or keep, or else r.Body or r.FormValue: the
// handler still gets the whole body. Its error is shown to the client, with status 400.
type Extractor func(r *http.Request, body []byte) (string, error)

// resolve checks the options and fills in defaults.
func (o *Options) resolve(store idem.Store) error {
	if o.Scope == nil {
		return invalid("Options.Scope is required, or one client could read another's responses")
	}
	return o.resolveAllButScope(store)
}

func (o *Options) resolveAllButScope(store idem.Store) error {
	switch {
	case store == nil:
		return invalid("the store is nil")
	case o.SafeToRerun && o.Reconcile != nil:
		return invalid("set SafeToRerun or Reconcile, not both")
	case o.KeyOnly && len(o.FingerprintHeaders) > 0:
		return invalid("KeyOnly compares nothing, so FingerprintHeaders would be ignored")
	case o.KeyOnly && o.Resume:
		return invalid("under KeyOnly, Resume could take the remaining steps with another request")
	case o.KeyOnly && o.narrowsFingerprint():
		return invalid("KeyOnly compares nothing, so IgnoreFields and FingerprintBody would be ignored")
	case slices.Contains(o.IgnoreFields, ""):
		return invalid("IgnoreFields has an empty name")
	case o.MaxRunTime < 0:
		return invalid("MaxRunTime is negative")
	case o.MaxResponseBytes < 0:
		return invalid("MaxResponseBytes is negative")
	case o.MaxBodyBytes < 0 || o.MaxBodyBytes > maxMaxBodyBytes:
		return invalid("MaxBodyBytes is %d, and must be 0 (the default) to %d", o.MaxBodyBytes, maxMaxBodyBytes)
	case o.Budget != nil && o.Budget.limit <= 0:
		return invalid("Budget has %d bytes, and must come from NewBudget with a positive size", o.Budget.limit)
	}
	if _, err := url.Parse(o.ProblemTypeBase); err != nil {
		return invalid("ProblemTypeBase is not a URL")
	}
	rules := idem.Rules{Retention: o.Retention, Lease: o.Lease}
	if err := rules.Resolve(); err != nil {
		return fmt.Errorf("idemhttp: %w", err)
	}
	var err error
	if o.Methods, err = tokenSet("Methods", o.Methods, strings.ToUpper); err != nil {
		return err
	}
	if o.FingerprintHeaders, err = tokenSet("FingerprintHeaders", o.FingerprintHeaders, http.CanonicalHeaderKey); err != nil {
		return err
	}

	if len(o.Methods) == 0 {
		o.Methods = defaultMethods
	}
	o.IgnoreFields = slices.Clone(o.IgnoreFields)
	o.Wait = max(cmp.Or(o.Wait, DefaultWait), 0)
	o.ReconcileAfter = cmp.Or(o.ReconcileAfter, DefaultReconcileAfter)
	o.MaxRunTime = cmp.Or(o.MaxRunTime, DefaultMaxRunTime)
	o.MaxBodyBytes = cmp.Or(o.MaxBodyBytes, DefaultMaxBodyBytes)
	o.MaxResponseBytes = cmp.Or(o.MaxResponseBytes, DefaultMaxResponseBytes)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Budget == nil {
		o.Budget = DefaultBudget()
	}
	if o.Outcome == nil {
		o.Outcome = DefaultOutcome
	}
	if o.WriteProblem == nil {
		o.WriteProblem = writeProblem
	}
	return nil
}

// tokenSet returns names sorted and in one spelling. A name that no request can
// have is an error, since it would silently turn a protection off.
func tokenSet(field string, names []string, spell func(string) string) ([]string, error) {
	var set []string
	for _, name := range names {
		if name == "" || !frontend.Printable(name) || strings.ContainsAny(name, ` "(),/:;<=>?@[\]{}`) {
			return nil, invalid("%s has %q, which is not a single name", field, name)
		}
		set = append(set, spell(name))
	}
	slices.Sort(set)
	return slices.Compact(set), nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("idemhttp: %w: %s", idem.ErrInvalid, fmt.Sprintf(format, args...))
}
