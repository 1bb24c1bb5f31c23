package idemadmin

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/admin"
)

const (
	// maxArguments holds every field but a result at its limit, however it is escaped.
	maxArguments = 64 << 10
	// longestEscape is the size of one byte in JSON at worst: \u0000.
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

func newExchange(w http.ResponseWriter, r *http.Request, service admin.Local) *exchange {
	w.Header().Set(admin.VersionHeader, admin.Version)
	w.Header().Set("Content-Type", admin.JSONType)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	return &exchange{request: r, response: w, service: service}
}

func (x *exchange) readBody() ([]byte, error) {
	limit := int64(maxArguments)
	if x.verb == admin.VerbResolve {
		limit += longestEscape * int64(x.service.Rules.MaxResultBytes)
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
	_ = admin.Encode(x, problem) // the client is gone
}
