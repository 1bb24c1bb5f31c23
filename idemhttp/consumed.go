package idemhttp

import (
	"bytes"
	"errors"
	"net/http"
	"reflect"
	"slices"
)

var errBodyConsumed = errors.New("outer middleware has read the request body without replacing it, so requests cannot be told apart")

// wasDrained reports whether someone has read a body of unknown length to its end.
// A read cannot tell that from an empty body, so it looks at what net/http has noted.
func wasDrained(r *http.Request) bool {
	if r.ContentLength >= 0 {
		return false // the length tells more
	}
	if outer, ok := r.Body.(*heldBody); ok {
		return outer.touched()
	}
	body := reflect.Indirect(reflect.ValueOf(r.Body))
	if body.Kind() != reflect.Struct || body.Type().PkgPath() != "net/http" {
		return false
	}
	// The server's bodies have the first field, and MaxBytesReader has the second.
	return slices.ContainsFunc([]string{"sawEOF", "err"}, func(name string) bool {
		field := body.FieldByName(name)
		return field.IsValid() && !field.IsZero()
	})
}

// consumed reports whether r had more than rest, by its headers, its parsed forms or drained.
func consumed(r *http.Request, rest []byte, drained bool) bool {
	return (drained || r.ContentLength > int64(len(rest)) || len(r.PostForm) > 0 || r.MultipartForm != nil) && isSpent(r, rest)
}

// isSpent reports whether rest is no more than a parser would leave behind.
func isSpent(r *http.Request, rest []byte) bool {
	return len(rest) == 0 || len(bytes.TrimLeft(rest, " \t\r\n")) == 0 && parseMedia(r.Header["Content-Type"]).isDocument()
}
