package idemhttp

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// maxLookupRequests bounds the answer for a reference that many requests share.
const maxLookupRequests = 100

// A Lookup is the answer of NewLookup's handler.
type Lookup struct {
	// Requests has one element for a key, and up to 100 for a reference, oldest first.
	Requests []RequestStatus `json:"requests"`
	// Truncated is set if the reference has more.
	Truncated bool `json:"truncated,omitempty"`
}

// A RequestStatus is what a client may know of its own request. It has no body,
// because a lookup does not pass the route's authorisation; a retry does.
type RequestStatus struct {
	Key       string     `json:"key"`
	State     idem.State `json:"state"`
	Operation string     `json:"operation"`
	Reference string     `json:"reference,omitempty"`
	// OriginalRequestID names the first request with the key.
	OriginalRequestID string    `json:"original_request_id,omitempty"`
	CreatedAt         time.Time `json:"created_at"`
	ExpiresAt         time.Time `json:"expires_at,omitzero"`
	// Status and Location are those of the response, if one is kept.
	Status   int    `json:"status,omitempty"`
	Location string `json:"location,omitempty"`
}

// NewLookup returns a handler that tells a client what became of its own requests,
// and never claims or runs anything. It answers a GET that has one of ?key=,
// ?reference= and an Idempotency-Key header. References need an idem.Finder.
//
// Of the options it uses Scope, RequestID, ProblemTypeBase, WriteProblem and Logger.
func NewLookup(store idem.Store, opts Options) (http.Handler, error) {
	if err := opts.resolve(store); err != nil {
		return nil, err
	}
	return &lookupHandler{opts, store}, nil
}

type lookupHandler struct {
	Options
	store idem.Store
}

func (h *lookupHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	requestID := h.nameRequest(w, r)
	found, p := h.lookUp(w, r)
	if p != nil {
		h.refuse(w, r, requestID, p)
		return
	}
	w.Header().Set("Cache-Control", "no-store")
	writeJSON(w, http.StatusOK, "application/json", found)
}

func (h *lookupHandler) lookUp(w http.ResponseWriter, r *http.Request) (found Lookup, p *Problem) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		return found, newProblem(CodeMethodNotAllowed, "a lookup is a GET")
	}
	scope, p := checkScope(h.Scope(r)) // an empty one would search every scope
	if p != nil {
		return found, p
	}
	key, reference, err := parseLookup(r)
	if err != nil {
		return found, newProblem(CodeLookupInvalid, err.Error())
	}
	if key != "" {
		found, err = h.byKey(r.Context(), scope, key)
	} else if finder, ok := h.store.(idem.Finder); ok {
		found, err = byReference(r.Context(), finder, scope, reference)
	} else {
		return found, newProblem(CodeLookupInvalid, "this server looks up keys only")
	}
	switch {
	case err != nil:
		return found, storeProblem(err)
	case len(found.Requests) == 0:
		return found, newProblem(CodeNotFound, "it did nothing, has expired, or is still on its way; if you send it again, keep its key")
	}
	return found, nil
}

func parseLookup(r *http.Request) (key, reference string, err error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return "", "", errors.New("the query is not URL-encoded")
	}
	keys, references := query["key"], query["reference"]
	if key, err = headerKey(r.Header); err != nil {
		return "", "", err
	} else if key != "" {
		keys = append(keys, key)
	}
	switch {
	case len(keys) == 1 && len(references) == 0 && keys[0] != "":
		return keys[0], "", frontend.CheckKeyLength(keys[0])
	case len(keys) == 0 && len(references) == 1 && references[0] != "":
		return "", references[0], checkReferenceLength(references[0])
	}
	return "", "", errors.New("give exactly one of ?key=, ?reference= and an Idempotency-Key header")
}

func (h *lookupHandler) byKey(ctx context.Context, scope, key string) (Lookup, error) {
	rec, err := h.store.Get(ctx, scope, key)
	// A client that quotes its key in the header may well quote it in ?key= too.
	if bare, malformed := frontend.ParseKeyLine(key); errors.Is(err, idem.ErrNotFound) && malformed == nil && bare != key {
		rec, err = h.store.Get(ctx, scope, bare)
	}
	if errors.Is(err, idem.ErrNotFound) {
		return Lookup{}, nil
	}
	if errors.Is(err, idem.ErrQuarantined) && rec.State == idem.StateQuarantined {
		err = nil
	}
	return Lookup{Requests: []RequestStatus{statusOf(&rec)}}, err
}

func byReference(ctx context.Context, store idem.Finder, scope, reference string) (found Lookup, err error) {
	for rec, err := range store.Find(ctx, idem.Query{Scope: scope, Reference: reference, Limit: maxLookupRequests + 1, WithResults: true}) {
		if err != nil {
			return found, err
		}
		found.Requests = append(found.Requests, statusOf(&rec))
	}
	slices.SortFunc(found.Requests, func(a, b RequestStatus) int { return a.CreatedAt.Compare(b.CreatedAt) })
	if len(found.Requests) > maxLookupRequests {
		found.Requests, found.Truncated = found.Requests[:maxLookupRequests], true
	}
	return found, nil
}

func statusOf(rec *idem.Record) RequestStatus {
	status := RequestStatus{
		Key: rec.Key, State: clientState(rec), Operation: rec.Operation, Reference: rec.Reference,
		OriginalRequestID: rec.OriginalRequestID(), CreatedAt: rec.CreatedAt.UTC(), ExpiresAt: rec.ExpiresAt.UTC(),
	}
	if rec.State.Settled() {
		resp, _, _ := storedResponse(rec) // the state is worth telling without it
		status.Status, status.Location = resp.Status, resp.Header.Get("Location")
	}
	return status
}
