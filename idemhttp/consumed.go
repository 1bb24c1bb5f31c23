package idemhttp

import (
	"bytes"
	"errors"
	"net/http"
)

var (
	errBodyConsumed = errors.New("outer middleware has read the request body without putting it back, so requests cannot be told apart; " +
		"if it replaces the body, it must set Request.ContentLength")
	errBodyInDoubt = errors.New("a body of unknown length is empty, as it would be if outer middleware had read it")
)

// checkBody refuses a request whose body may have had more than rest, since two
// different requests could then look the same. compared says whether the body has
// a part in telling requests apart.
func checkBody(r *http.Request, rest []byte, compared bool) *Problem {
	short := r.ContentLength > int64(len(rest))
	switch {
	case (short || len(r.PostForm) > 0 || r.MultipartForm != nil) && isSpent(r, rest):
		return misconfigured(errBodyConsumed)
	case !compared:
		return nil
	case short && !mayBeDecompressed(r):
		return misconfigured(errBodyConsumed)
	case r.ContentLength < 0 && isSpent(r, rest):
		// net/http offers no way to tell a drained body from one that was sent empty.
		return newProblem(CodeMisconfigured, "this request did nothing; if its body is empty, send it with Content-Length: 0").because(errBodyInDoubt)
	}
	return nil
}

// mayBeDecompressed reports whether ContentLength may describe other bytes than those
// of the body. Decompressing middleware keeps Content-Encoding or removes Content-Length.
func mayBeDecompressed(r *http.Request) bool {
	return len(r.Header["Content-Encoding"]) > 0 || len(r.Header["Content-Length"]) == 0
}

// isSpent reports whether rest is no more than a parser would leave behind.
func isSpent(r *http.Request, rest []byte) bool {
	return len(rest) == 0 || len(bytes.TrimLeft(rest, " \t\r\n")) == 0 && parseMedia(r.Header["Content-Type"]).isDocument()
}
