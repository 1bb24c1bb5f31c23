package idemhttp

import (
	"bytes"
	"errors"
	"net/http"
	"reflect"
)

var errBodyConsumed = errors.New("outer middleware seems to have read the request body without replacing it, so requests " +
	"cannot be told apart; if the body was meant to be empty, the client must send Content-Length: 0")

// A bodyState is what a body shows, before we read it, of earlier readers.
type bodyState uint8

const (
	bodyOpaque bodyState = iota
	bodyBeforeEOF
	bodyAtEOF
)

// stateOf looks into net/http's own bodies, because a read cannot tell an empty
// chunked body from a drained one. It only ever reads a flag: if a release of Go
// renames that, every body is opaque, and likelyConsumed judges by the headers.
func stateOf(r *http.Request) bodyState {
	if r.ContentLength >= 0 {
		return bodyOpaque // the length tells more
	}
	if outer, ok := r.Body.(*heldBody); ok {
		return outer.state()
	}
	v := reflect.Indirect(reflect.ValueOf(r.Body))
	if v.Kind() != reflect.Struct || v.Type().PkgPath() != "net/http" {
		return bodyOpaque
	}
	switch sawEOF := v.FieldByName("sawEOF"); {
	case sawEOF.Kind() != reflect.Bool:
		return bodyOpaque
	case sawEOF.Bool():
		return bodyAtEOF
	}
	return bodyBeforeEOF
}

// consumed reports whether r's headers or parsed forms prove that it had more than rest.
func consumed(r *http.Request, rest []byte) bool {
	return isSpent(r, rest) && (r.ContentLength > int64(len(rest)) || len(r.PostForm) > 0 || r.MultipartForm != nil)
}

// likelyConsumed reports whether a body of unknown length probably had more than
// rest. Refusing an empty request in error costs less than replaying a wrong response.
func likelyConsumed(r *http.Request, before bodyState, rest []byte) bool {
	if r.ContentLength >= 0 || !isSpent(r, rest) {
		return false
	}
	mediaType := r.Header["Content-Type"]
	// A parser can stop at the end of its document, short of EOF.
	return before == bodyAtEOF || parseMedia(mediaType).isDocument() || before == bodyOpaque && len(mediaType) > 0
}

// isSpent reports whether rest is no more than a parser would leave behind.
func isSpent(r *http.Request, rest []byte) bool {
	return len(rest) == 0 || len(bytes.TrimLeft(rest, " \t\r\n")) == 0 && parseMedia(r.Header["Content-Type"]).isDocument()
}
