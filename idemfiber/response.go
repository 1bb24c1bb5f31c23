package idemfiber

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"
)

// A client is the http.ResponseWriter on which idemhttp answers. Handlers write to fasthttp's
// response, which is sent only after they have all returned. So a client collects idemhttp's
// answer on the side, and send then makes fasthttp's response match it.
type client struct {
	resp    *fasthttp.Response
	current http.Header // what resp has now

	header http.Header
	status int
	body   []byte
	// hasRest says that resp has a stream that was too long to store, of which body is the start.
	hasRest bool
}

func newClient(resp *fasthttp.Response) client {
	w := client{resp: resp, header: http.Header{}}
	w.readHeader(w.header)
	// fasthttp always reports a Content-Type. Taken for outer middleware's, it would not be stored.
	delete(w.header, "Content-Type")
	w.current = maps.Clone(w.header)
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

// readHeader leaves out the body's framing, which fasthttp works out for each response.
func (w *client) readHeader(dst http.Header) {
	copyHeader(dst, w.resp.Header.All())
	delete(dst, "Content-Length")
	delete(dst, "Transfer-Encoding")
}

// copyHeaderTo replaces dst with the header that the handlers have left.
func (w *client) copyHeaderTo(dst http.Header) {
	if len(w.resp.Header.PeekTrailerKeys()) > 0 {
		// This makes them headers. fasthttp sends no trailers after a body of known length.
		w.resp.Header.Del("Trailer")
	}
	clear(dst)
	w.readHeader(dst)
	w.current = dst
	// fasthttp reports its default type for an empty body too, but does not send it.
	if w.isEmpty() && dst.Get("Content-Type") == fiber.MIMETextPlainCharsetUTF8 {
		w.current = maps.Clone(dst)
		delete(dst, "Content-Type")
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
		case err != io.EOF:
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

// setHeader gives fasthttp's response the client's header. It touches only what differs.
func (w *client) setHeader() {
	for name, values := range w.current {
		if !slices.Equal(values, w.header[name]) {
			w.deleteHeader(name)
		}
	}
	for name, values := range w.header {
		if name == "Trailer" || slices.Equal(values, w.current[name]) {
			continue
		}
		for _, value := range values { // a trailer that net/http has stored becomes a header
			w.resp.Header.Add(strings.TrimPrefix(name, http.TrailerPrefix), value)
		}
	}
	w.current = maps.Clone(w.header)
}

// deleteHeader deletes every spelling of name, since Config.DisableHeaderNormalizing allows several.
func (w *client) deleteHeader(name string) {
	var spellings []string
	for spelling := range w.resp.Header.All() {
		if strings.EqualFold(string(spelling), name) {
			spellings = append(spellings, string(spelling))
		}
	}
	for _, spelling := range spellings {
		w.resp.Header.Del(spelling)
	}
}

// send makes what was written to w fasthttp's response.
func (w *client) send() {
	w.setHeader()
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
