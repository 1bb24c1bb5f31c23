package idemhttp

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/json"
	"io"
	"maps"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// replay answers from a settled record.
func (x *exchange) replay(rec *idem.Record) *Problem {
	w := x.w
	resp, kept, err := storedResponse(rec)
	coding := resp.unacceptedCoding(x.r.Header)
	// A client that reads slowly keeps all this in memory for as long as it likes.
	if cost := int64(len(rec.Result.Body)) + decompressorCosts[coding]; !x.memory.take(x.r.Context(), cost, cost) {
		return overloaded()
	}
	if rec.State == idem.StateCompleted || rec.Steps.HasCompleted() {
		AttemptFrom(x.r.Context()).beginInnerRun() // so that an outer instance does not take a 410 for a failure
	}
	decompressed := resp.decompress(coding)
	header := w.Header()
	resp.setHeader(header)
	header.Set(HeaderReplayed, "true")
	header.Set(HeaderOriginalTime, rec.CreatedAt.UTC().Format(time.RFC3339))
	header.Set(HeaderExpires, rec.ExpiresAt.UTC().Format(time.RFC3339))
	if id := rec.OriginalRequestID(); id != "" {
		header.Set(HeaderOriginalRequestID, id)
	}
	if !kept {
		detail := "the first request " + rec.State.String() + "; do not send it under a new key to get its response"
		return newProblem(CodeResultUnavailable, detail).about(rec).because(err)
	}
	markIfMisleading(header, rec.State, rec.Steps, effectiveStatus(resp.Status, resp.Header))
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
		maps.DeleteFunc(resp.Header, func(name string, _ []string) bool { return frontend.IsForFirstCaller(name) })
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
	if name, _, err := mime.ParseMediaType(res.Type); err == nil && strings.Contains(name, "/") && frontend.Printable(res.Type) {
		return res.Type
	}
	if json.Valid(res.Body) {
		return "application/json"
	}
	return "application/octet-stream"
}

const (
	// maxDecompressedBytes bounds the time that a replay spends decompressing.
	maxDecompressedBytes = 128 << 20
	// maxZstdWindow is RFC 9659's limit for HTTP, and bounds the decoder's memory.
	maxZstdWindow = 8 << 20
)

// decompressorCosts has the most memory that each coding's decompressor holds, however
// short the body: its window, and room for its tables and blocks.
var decompressorCosts = map[string]int64{
	"gzip":    48 << 10,
	"deflate": 48 << 10,
	"br":      17 << 20,
	"zstd":    maxZstdWindow + 2<<20,
}

// describesEncodedBody are the headers that are untrue of a decompressed body.
var describesEncodedBody = []string{"Content-Encoding", "Content-Length", "Content-Digest", "Content-MD5", "Repr-Digest", "Digest"}

// unacceptedCoding returns the one coding of r's body if the request does not accept it, or else "".
func (r Response) unacceptedCoding(request http.Header) string {
	lines := r.Header["Content-Encoding"]
	if len(lines) != 1 {
		return ""
	}
	coding := codingName(lines[0])
	if accepts(request["Accept-Encoding"], coding) {
		return ""
	}
	return coding
}

// decompress returns r's body as a stream, and changes r's header to match. It returns nil
// if the body is to be sent as it is stored: the coding is empty or unknown, or the body
// cannot be decompressed.
func (r Response) decompress(coding string) io.ReadCloser {
	// A dry run finds damage before the status is sent, without holding the whole output.
	trial := decompressor(coding, r.Body)
	if trial == nil {
		return nil
	}
	size, err := io.Copy(io.Discard, io.LimitReader(trial, maxDecompressedBytes+1))
	_ = trial.Close()
	if err != nil || size > maxDecompressedBytes {
		return nil
	}
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool {
		return frontend.ContainsFold(describesEncodedBody, strings.TrimPrefix(name, http.TrailerPrefix))
	})
	return decompressor(coding, r.Body)
}

// decompressor returns nil if the coding is unknown, or body does not start like it.
func decompressor(coding string, body []byte) io.ReadCloser {
	switch coding {
	case "gzip":
		if r, err := gzip.NewReader(bytes.NewReader(body)); err == nil {
			return r
		}
	case "deflate":
		if r, err := zlib.NewReader(bytes.NewReader(body)); err == nil {
			return r
		}
		return flate.NewReader(bytes.NewReader(body)) // some servers leave out zlib's wrapper
	case "br":
		return io.NopCloser(brotli.NewReader(bytes.NewReader(body)))
	case "zstd":
		if r, err := zstd.NewReader(bytes.NewReader(body), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxZstdWindow)); err == nil {
			return r.IOReadCloser()
		}
	}
	return nil
}

// accepts reports whether the lines of an Accept-Encoding header allow a coding. With
// no such header RFC 9110 allows any, but clients like curl then decompress none.
func accepts(lines []string, coding string) bool {
	byWildcard := false
	for _, item := range listedNames(lines) {
		name, parameter, weighted := strings.Cut(item, ";")
		_, weight, _ := strings.Cut(parameter, "=")
		q, _ := strconv.ParseFloat(strings.TrimSpace(weight), 64) // zero if malformed
		switch allowed := !weighted || q > 0; codingName(name) {
		case coding:
			return allowed
		case "*":
			byWildcard = allowed
		}
	}
	return byWildcard
}

// codingName returns a content coding in one spelling, in which x-gzip is gzip.
func codingName(text string) string {
	return strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "x-")
}
