package idemfiber

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"
)

// A client is the http.ResponseWriter on which idemhttp answers. Handlers write to fasthttp's
// response, which is sent only after they have all returned. So a client collects idemhttp's
// answer on the side, and send then makes fasthttp's response match it.
type client struct {
	resp   *fasthttp.Response
	header http.Header
	status int
	body   []byte
	// hasRest says that resp has a stream that was too long to store, of which body is the start.
	hasRest bool
}

func newClient(resp *fasthttp.Response) client {
	w := client{resp: resp, header: make(http.Header)}
	// fasthttp always reports a Content-Type. Taken for outer middleware's, it would not be stored.
	for name, value := range resp.Header.All() {
		if !isFraming(name) && string(name) != fiber.HeaderContentType {
			w.header.Add(string(name), string(value))
		}
	}
	return w
}

func (w *client) Header() http.Header { return w.header }

func (w *client) WriteHeader(status int) {
	if w.status == 0 {
		w.status = status
	}
}

func (w *client) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	w.body = append(w.body, p...)
	return len(p), nil
}

// isFraming reports whether fasthttp works out a header for each response by itself.
func isFraming(name []byte) bool {
	return string(name) == fiber.HeaderContentLength || string(name) == fiber.HeaderTransferEncoding
}

// copyHeaderTo replaces dst with the header that the handlers have left.
func (w *client) copyHeaderTo(dst http.Header) {
	if len(w.resp.Header.PeekTrailerKeys()) > 0 {
		// This makes them headers. fasthttp sends no trailers after a body of known length.
		w.resp.Header.Del("Trailer")
	}
	clear(dst)
	for name, value := range w.resp.Header.All() {
		if !isFraming(name) {
			dst.Add(string(name), string(value))
		}
	}
	// fasthttp reports its default type for an empty body too, but does not send it.
	if w.isEmpty() && dst.Get(fiber.HeaderContentType) == fiber.MIMETextPlainCharsetUTF8 {
		delete(dst, fiber.HeaderContentType)
	}
}

// isEmpty reports whether the handlers have left no body.
func (w *client) isEmpty() bool { return !w.resp.IsBodyStream() && len(w.resp.Body()) == 0 }

// streamChunk is how much of a stream is read at a time.
const streamChunk = 32 << 10

var errStreamLength = errors.New("idemfiber: the response's stream is not as long as was declared")

// copyBodyTo writes the handlers' body to dst, which is idemhttp's. It stops reading a stream
// once idemhttp passes that on as too long to store.
func (w *client) copyBodyTo(dst io.Writer) error {
	stream := w.resp.BodyStream()
	if stream == nil {
		_, err := dst.Write(w.resp.Body())
		return err
	}
	declared, length := int64(w.resp.Header.ContentLength()), int64(0)
	for chunk := make([]byte, streamChunk); w.status == 0; {
		n, err := stream.Read(chunk)
		length += int64(n)
		_, _ = dst.Write(chunk[:n]) // to memory
		switch {
		case err == nil:
			continue
		case err != io.EOF: //nolint:errorlint // an error that only wraps EOF is a stream that broke off
			err = fmt.Errorf("idemfiber: reading the response's stream: %w", err)
		case declared >= 0 && length != declared:
			err = errStreamLength
		default:
			err = nil
		}
		w.resp.ResetBody()
		return err
	}
	w.hasRest = true
	return nil
}

// addHeader sets the headers that fasthttp's response lacks, or has with other values.
func (w *client) addHeader() {
	// Deleting one name can reorder the values of another. So all deleting comes first, and lists are always replaced.
	missing := make([]string, 0, usualHeaderLines)
	for spelled, values := range w.header {
		name := strings.TrimPrefix(spelled, http.TrailerPrefix) // a trailer that net/http stored becomes a header
		count, same := w.compare(name, values)
		if same || name == fiber.HeaderTrailer {
			continue
		}
		if missing = append(missing, spelled); count > 0 {
			w.deleteHeaders(func(other []byte) bool { return isNamed(other, name) })
		}
	}
	for _, spelled := range missing {
		for _, value := range w.header[spelled] {
			w.resp.Header.Add(strings.TrimPrefix(spelled, http.TrailerPrefix), value)
		}
	}
}

// compare counts the values that fasthttp's response has for name, and reports whether it and values have the same single one.
func (w *client) compare(name string, values []string) (count int, same bool) {
	for other, value := range w.resp.Header.All() {
		if isNamed(other, name) {
			count++
			same = count == 1 && len(values) == 1 && values[0] == string(value)
		}
	}
	return count, same
}

func (w *client) deleteHeaders(unwanted func(name []byte) bool) {
	var names []string
	for name := range w.resp.Header.All() {
		if unwanted(name) {
			names = append(names, string(name))
		}
	}
	for _, name := range names {
		w.resp.Header.Del(name)
	}
}

// send makes what was written to w fasthttp's response.
func (w *client) send() {
	// A refusal can replace the handler's response, whose headers must then go.
	w.deleteHeaders(func(name []byte) bool {
		return w.header[string(name)] == nil && !isFraming(name) && w.header.Values(string(name)) == nil
	})
	w.addHeader()
	w.resp.SetStatusCode(w.status)
	if !w.hasRest {
		w.resp.SetBodyRaw(w.body)
		return
	}
	// Setting a stream closes the one before it, so that one first moves to another Response.
	owner := new(fasthttp.Response)
	swap(owner, w.resp)
	owner.Header.CopyTo(&w.resp.Header)
	w.resp.SkipBody, w.resp.ImmediateHeaderFlush = owner.SkipBody, owner.ImmediateHeaderFlush
	w.resp.SetBodyStream(resumed{io.MultiReader(bytes.NewReader(w.body), owner.BodyStream()), owner}, owner.Header.ContentLength())
}

// swap moves two values, so that neither ends up shared as it would by a copy.
func swap[T any](a, b *T) { *a, *b = *b, *a }

// resumed is a stream whose start has been read and put back.
type resumed struct {
	io.Reader
	owner *fasthttp.Response
}

func (r resumed) Close() error { return r.owner.CloseBodyStream() }
