package idemadmin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/admin"
)

// Options configures New.
type Options struct {
	// Authorize is required.
	Authorize Authorizer
	// MaxResultBytes limits the result of a resolution, as the store's own limit
	// does. The default is the store's default, 4 MiB.
	MaxResultBytes int
	// QuietPeriod is how long a record must have been indeterminate before it can be
	// voided. The default is [idem.DefaultQuietPeriod]; negative is none. If your
	// reconciler has an [idem.QuietPeriod] of its own, give the same.
	QuietPeriod time.Duration
	// Logger gets one line for each request, with its verb, actor and error, and
	// no key. By default nothing is printed.
	Logger *slog.Logger
}

// New returns the admin handler of a store. It takes the last segment of the path
// for the verb, so it can be mounted under any prefix.
//
// If store has the Backup and Compact methods of the embedded engine, those verbs work too.
func New(store idem.Operable, opts Options) (http.Handler, error) {
	switch {
	case store == nil:
		return nil, fmt.Errorf("%w: the store is nil", idem.ErrInvalid)
	case opts.Authorize == nil:
		return nil, fmt.Errorf("%w: Options.Authorize is required; see BearerTokens", idem.ErrInvalid)
	}
	service := admin.Local{Store: store, Rules: idem.Rules{MaxResultBytes: opts.MaxResultBytes}, QuietPeriod: opts.QuietPeriod}
	if err := service.Rules.Resolve(); err != nil {
		return nil, err
	}
	return &handler{service: service, authorize: opts.Authorize, logger: cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))}, nil
}

type handler struct {
	service   admin.Local
	authorize Authorizer
	logger    *slog.Logger
	// An authoriser may go by a cookie or a client certificate, which a browser
	// also sends on behalf of other sites.
	crossOrigin http.CrossOriginProtection
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set(admin.VersionHeader, admin.Version)
	w.Header().Set("Content-Type", admin.JSONType)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	x := &exchange{request: r, response: w, service: h.service}
	err := h.serve(x)

	level, attrs := slog.LevelInfo, []slog.Attr{slog.String("verb", x.verb), slog.String("actor", x.service.Actor)}
	if err != nil {
		attrs = append(attrs, slog.String("error", err.Error()))
		if !errors.Is(err, idem.ErrNotFound) {
			level = slog.LevelWarn
		}
	}
	h.logger.LogAttrs(r.Context(), level, "idemadmin: request", attrs...)
	if err != nil {
		x.fail(err)
	}
}

func (h *handler) serve(x *exchange) error {
	r := x.request
	name := path.Base(r.URL.Path)
	v, ok := verbs[name]
	if !ok {
		names := strings.Join(slices.Sorted(maps.Keys(verbs)), ", ")
		return &admin.Problem{Status: http.StatusNotFound, Code: "unknown-verb", Detail: "idemkv: the URL must end in one of " + names}
	}
	x.verb = name
	if r.Method != http.MethodPost {
		x.response.Header().Set("Allow", http.MethodPost)
		return &admin.Problem{Status: http.StatusMethodNotAllowed, Code: "method", Detail: "idemkv: every verb takes POST"}
	}
	if err := h.crossOrigin.Check(r); err != nil {
		return fmt.Errorf("%w: %w", admin.ErrDenied, err)
	}
	actor, err := h.authorize(r, v.access)
	if err == nil && actor == "" {
		err = errors.New("the authoriser named no actor")
	}
	if err != nil {
		// The caller sees only the Problem. The authoriser's error is for the log.
		return fmt.Errorf("%w: %w", admin.ProblemOf(fmt.Errorf("%w: %s needs %s access", admin.ErrDenied, name, v.access)), err)
	}
	x.service.Actor = actor
	if r.URL.RawQuery != "" {
		return fmt.Errorf("%w: arguments go in a JSON body, because URLs are logged", idem.ErrInvalid)
	}
	return v.serve(x)
}

const (
	// maxArguments is enough for all fields except the result, at their longest and fully escaped.
	maxArguments = 64 << 10
	// longestEscape is the most that one byte can take in JSON: \u0000.
	longestEscape = 6
	// stallLimit is how long one write may take. A backup that nobody reads would
	// otherwise keep compaction from freeing disk space for ever.
	stallLimit = time.Minute
)

// An exchange is one request, and the writer of its answer.
type exchange struct {
	request  *http.Request
	response http.ResponseWriter
	service  admin.Local
	verb     string
	started  bool
}

func (x *exchange) readBody() ([]byte, error) {
	limit := int64(maxArguments)
	switch longestResult := longestEscape * int64(x.service.Rules.MaxResultBytes); x.verb {
	case admin.VerbResolve:
		limit += longestResult
	case admin.VerbResolveMany:
		limit += longestResult + admin.BatchBytes
	}
	tooLarge := fmt.Errorf("%w: the request is over its limit of %d bytes", idem.ErrTooLarge, limit)
	if x.request.ContentLength > limit {
		return nil, tooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(x.response, x.request.Body, limit))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return nil, tooLarge
	} else if err != nil {
		return nil, fmt.Errorf("%w: reading the request: %w", idem.ErrInvalid, err)
	}
	// The server's WriteTimeout is meant for payments, not for a backup or a compaction.
	x.setWriteDeadline(time.Time{})
	return body, nil
}

func (x *exchange) setWriteDeadline(deadline time.Time) {
	// Behind a middleware that hides the connection, the server's own timeout stays.
	_ = http.NewResponseController(x.response).SetWriteDeadline(deadline)
}

func (x *exchange) Write(p []byte) (int, error) {
	x.started = true
	x.setWriteDeadline(time.Now().Add(stallLimit))
	defer x.setWriteDeadline(time.Time{})
	return x.response.Write(p)
}

// fail answers with err. If it is too late for a status, it breaks the connection,
// so that the client does not take the part that it has for the whole.
func (x *exchange) fail(err error) {
	if x.started {
		panic(http.ErrAbortHandler)
	}
	problem := admin.ProblemOf(err)
	x.response.Header().Set("Content-Type", admin.ProblemType)
	x.response.WriteHeader(problem.Status)
	_ = admin.Encode(x, problem) // fails only if the client is gone
}

// nothing is the request or the answer {}.
type nothing struct{}

var verbs = map[string]struct {
	access Access
	serve  func(*exchange) error
}{
	admin.VerbGet:         {Read, withAnswer(admin.Local.Get)},
	admin.VerbFind:        {Read, withListing(admin.Local.Find)},
	admin.VerbUnresolved:  {Read, withListing(admin.Local.Unresolved)},
	admin.VerbStats:       {Read, withAnswer(func(l admin.Local, ctx context.Context, _ nothing) (admin.Stats, error) { return l.Stats(ctx) })},
	admin.VerbResolve:     {Change, withAnswer(admin.Local.Resolve)},
	admin.VerbResolveMany: {Change, withAnswer(admin.Local.ResolveMany)},
	admin.VerbErase:       {Change, withAnswer(admin.Local.Erase)},
	admin.VerbCompact:     {Change, withAnswer(func(l admin.Local, ctx context.Context, _ nothing) (nothing, error) { return nothing{}, l.Compact(ctx) })},
	admin.VerbBackup:      {Backup, withRequest(backup)},
	admin.VerbMark:        {Backup, withAnswer(admin.Local.Mark)},
	admin.VerbExport:      {Backup, withRequest(export)},
}

// withRequest decodes the request's body for serve.
func withRequest[Request any](serve func(context.Context, *exchange, Request) error) func(*exchange) error {
	return func(x *exchange) error {
		body, err := x.readBody()
		if err != nil {
			return err
		}
		var req Request
		if err := admin.DecodeRequest(body, &req); err != nil {
			return err
		}
		return serve(x.request.Context(), x, req)
	}
}

// withAnswer serves a method that returns one JSON value.
func withAnswer[Request, Answer any](method func(admin.Local, context.Context, Request) (Answer, error)) func(*exchange) error {
	return withRequest(func(ctx context.Context, x *exchange, req Request) error {
		answer, err := method(x.service, ctx, req)
		if err != nil {
			return err
		}
		return admin.Encode(x, answer)
	})
}

// withListing serves a search, and streams its records.
func withListing[Request any](method func(admin.Local, context.Context, Request, func(admin.Record) error) (admin.Summary, error)) func(*exchange) error {
	return withRequest(func(ctx context.Context, x *exchange, req Request) error {
		_, err := admin.WriteListing(x, func(each func(admin.Record) error) (admin.Summary, error) {
			return method(x.service, ctx, req, each)
		})
		return err
	})
}

func backup(ctx context.Context, x *exchange, _ nothing) error {
	x.response.Header().Set("Content-Type", admin.BackupType)
	return x.service.Backup(ctx, x)
}

func export(ctx context.Context, x *exchange, span idem.Span) error {
	x.response.Header().Set("Content-Type", admin.ExportType)
	return x.service.WriteExport(ctx, x, span)
}
