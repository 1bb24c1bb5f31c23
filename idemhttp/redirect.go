package idemhttp

import (
	"context"
	"encoding/hex"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/idemkv/idemkv"
)

// A 307 or 308 from the handler releases the key, and the client claims it again
// under the new URL. A retry to the first URL then conflicts, and the handler cannot
// be asked whether it would redirect, since it might act instead. So a redirect is
// noted in a record of its own, and sent again if it leads to the key's holder.

// redirectOperation marks the notes. It is stored data, as is the form of their keys.
const redirectOperation = "idemhttp-redirect/1"

// maxRedirects is as many as http.Client follows.
const maxRedirects = 10

// noteKey names the note for the request that has this exchange's key and that fingerprint.
func (x *exchange) noteKey(request idemkv.Fingerprint) string {
	sum := idemkv.FingerprintOf(append(request[:], x.req.Key...))
	return redirectOperation + "/" + hex.EncodeToString(sum[:])
}

// follow returns the request that a client sends after resp, if that is r again at
// another URL of the same host. Otherwise it returns nil.
func follow(r *http.Request, resp Response) *http.Request {
	if resp.Status != http.StatusTemporaryRedirect && resp.Status != http.StatusPermanentRedirect {
		return nil
	}
	from, err := url.ParseRequestURI(target(r))
	if err != nil {
		return nil
	}
	to, err := from.Parse(resp.Header.Get("Location"))
	if err != nil || to.Host != "" && !strings.EqualFold(to.Host, r.Host) {
		return nil
	}
	next := *r
	next.URL, next.RequestURI = to, to.RequestURI()
	return &next
}

// noteRedirect stores resp if it is such a redirect. A failure costs a retry its
// replay and no more, so it is only logged.
func (x *exchange) noteRedirect(ctx context.Context, resp Response) {
	if x.KeyOnly || follow(x.r, resp) == nil {
		return
	}
	note := idemkv.Request{
		Scope: x.req.Scope, Key: x.noteKey(x.req.Fingerprint), Operation: redirectOperation,
		Fingerprint: x.req.Fingerprint, Retention: x.Retention, TakeOver: true,
	}
	_, _, err := idemkv.Do(ctx, x.store, note, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) { return resp.Result() })
	if err != nil {
		x.Logger.ErrorContext(ctx, "idemhttp: redirect not stored", "request_id", x.req.RequestID, "error", err)
	}
}

// notedRedirect returns the redirect that a request got, or a zero Response.
func (x *exchange) notedRedirect(request idemkv.Fingerprint) (Response, error) {
	note, err := x.store.Get(x.r.Context(), x.req.Scope, x.noteKey(request))
	if errors.Is(err, idemkv.ErrNotFound) || err == nil && note.Operation != redirectOperation {
		return Response{}, nil
	}
	resp, _ := ParseResult(note.Result) // zero if the note is unfinished or erased
	return resp, err
}

// conflict answers a request whose key is held under another fingerprint.
func (x *exchange) conflict(holder *idemkv.Record) *Problem {
	var first Response
	r, request := x.r, x.req.Fingerprint
	for hop := range maxRedirects {
		resp, err := x.notedRedirect(request)
		if err != nil {
			return storeProblem(err)
		}
		if r = follow(r, resp); r == nil {
			break
		}
		if hop == 0 {
			first = resp
		}
		if request = fingerprint(r, x.body.bytes(), x.FingerprintHeaders); request == holder.Fingerprint {
			// Not the holder's response: the new URL may have its own authorisation.
			first.Send(x.w)
			return nil
		}
	}
	if holder.State == idemkv.StateInFlight {
		// The holder may be a duplicate that is about to be redirected as this one was.
		resp, err := x.notedRedirect(holder.Fingerprint)
		if err != nil {
			return storeProblem(err)
		}
		if resp.Status != 0 {
			return inFlight()
		}
	}
	return newProblem(CodeKeyReused, "a retry must have the same method, URL and body; a new request needs a new key")
}
