package idemhttp

import (
	"encoding/json"
	"io"
	"maps"
	"mime"
	"net/http"
	"strings"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// replay answers from a settled record.
func (x *exchange) replay(rec *idem.Record) *Problem {
	w := x.w
	resp, kept, err := storedResponse(rec)
	decompressed := resp.decompressFor(x.r.Header)
	header := w.Header()
	resp.setHeader(header)
	values := []string{"true", rec.CreatedAt.UTC().Format(time.RFC3339), rec.ExpiresAt.UTC().Format(time.RFC3339), originalRequestID(rec)}
	for i, name := range []string{HeaderReplayed, HeaderOriginalTime, HeaderExpires, HeaderOriginalRequestID} {
		if values[i] != "" {
			header[name] = values[i : i+1 : i+1]
		}
	}
	if !kept {
		detail := "the first request " + rec.State.String() + "; do not send it under a new key to get its response"
		return newProblem(CodeResultUnavailable, detail).about(rec).because(err)
	}
	if decompressed == nil {
		resp.write(w)
		return nil
	}
	defer decompressed.Close()
	w.WriteHeader(resp.Status)
	_, _ = io.Copy(w, decompressed) // a client that is gone will retry
	return nil
}

// storedResponse returns the response of a settled record, if it has one. An error
// says why a result that is there cannot be read.
func storedResponse(rec *idem.Record) (resp Response, kept bool, err error) {
	switch {
	case rec.NoResult:
		return resp, false, nil
	case strings.HasPrefix(rec.Result.Type, resultTypePrefix):
		resp, err = ParseResult(rec.Result)
		// Earlier releases stored some of these.
		maps.DeleteFunc(resp.Header, func(name string, _ []string) bool { return isForFirstCaller(name) })
		return resp, err == nil, err
	}
	// Someone who knows nothing of HTTP settled the record.
	resp = Response{Status: http.StatusOK, Body: rec.Result.Body}
	if rec.State == idem.StateFailed {
		resp.Status = http.StatusBadRequest
	}
	if len(resp.Body) > 0 {
		resp.Header = http.Header{"Content-Type": {mediaTypeOf(rec.Result)}, "X-Content-Type-Options": {"nosniff"}}
	}
	return resp, true, nil
}

func mediaTypeOf(res idem.Result) string {
	if name, _, err := mime.ParseMediaType(res.Type); err == nil && strings.Contains(name, "/") && printable(res.Type) {
		return res.Type
	}
	if json.Valid(res.Body) {
		return "application/json"
	}
	return "application/octet-stream"
}
