package idemadmin

import (
	"cmp"
	"errors"
	"fmt"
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
// If store has the Backup and Compact methods of [idemkv.Engine], those verbs work too.
func New(store idem.Operable, opts Options) (http.Handler, error) {
	switch {
	case store == nil:
		return nil, fmt.Errorf("%w: the store is nil", idem.ErrInvalid)
	case opts.Authorize == nil:
		return nil, fmt.Errorf("%w: Options.Authorize is required; see BearerTokens", idem.ErrInvalid)
	}
	h := &handler{
		service:   admin.Local{Store: store, Rules: idem.Rules{MaxResultBytes: opts.MaxResultBytes}, QuietPeriod: opts.QuietPeriod},
		authorize: opts.Authorize,
		logger:    cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)),
	}
	if err := h.service.Rules.Resolve(); err != nil {
		return nil, err
	}
	return h, nil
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
	x := newExchange(w, r, h.service)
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
		// The caller gets the Problem alone, and the log both.
		return fmt.Errorf("%w: %w", admin.ProblemOf(fmt.Errorf("%w: %s needs %s access", admin.ErrDenied, name, v.access)), err)
	}
	x.service.Actor = actor
	if r.URL.RawQuery != "" {
		return fmt.Errorf("%w: arguments go in a JSON body, because URLs are logged", idem.ErrInvalid)
	}
	return v.serve(x)
}
