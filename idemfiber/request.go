package idemfiber

import (
	"bytes"
	"crypto/tls"
	"io"
	"maps"
	"mime/multipart"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"syscall"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"
)

// newRequest describes c's request to idemhttp. fasthttpadaptor.ConvertRequest will not do:
// it reads a streamed body without a limit, and its strings change when fasthttp reuses their bytes.
func newRequest(c fiber.Ctx) *http.Request {
	req, server := c.Request(), c.RequestCtx()
	r := http.Request{
		Method:     c.Method(),
		RequestURI: string(req.Header.RequestURI()),
		URL:        &url.URL{Path: string(req.URI().Path()), RawQuery: string(req.URI().QueryString())},
		Proto:      "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header:     headerOf(req),
		RemoteAddr: server.RemoteAddr().String(),
		TLS:        server.TLSConnectionState(),
		Body:       http.NoBody,
	}
	r.Host = r.Header.Get("Host")
	if req.IsBodyStream() {
		r.Body = io.NopCloser(req.BodyStream())
		if length := req.Header.ContentLength(); length >= -1 { // -2 means that there is no body
			r.ContentLength = int64(length)
		}
	}
	return r.WithContext(c.Context())
}

// hasHeader does not use Peek, which minds case under Config.DisableHeaderNormalizing.
func hasHeader(req *fasthttp.Request, wanted string) bool {
	for name := range req.Header.All() {
		if isNamed(name, wanted) {
			return true
		}
	}
	return false
}

func isNamed(name []byte, wanted string) bool {
	return len(name) == len(wanted) && strings.EqualFold(string(name), wanted)
}

// These are the capacities that headerOf starts with, which are enough for a usual API call.
const (
	usualHeaderBytes = 256
	usualHeaderLines = 8
)

// headerOf copies a request's header. Its lines share a few allocations.
func headerOf(req *fasthttp.Request) http.Header {
	var text strings.Builder
	text.Grow(usualHeaderBytes)
	header, values := make(http.Header), make([]string, 0, usualHeaderLines)
	for rawName, rawValue := range req.Header.All() {
		start := text.Len()
		text.Write(rawName)
		text.Write(rawValue)
		line := text.String()[start:]
		name, value := http.CanonicalHeaderKey(line[:len(rawName)]), line[len(rawName):]
		if earlier := header[name]; earlier != nil {
			header[name] = append(earlier, value)
			continue
		}
		values = append(values, value)
		header[name] = slices.Clip(values[len(values)-1:])
	}
	return header
}

// heldBody returns the body as it was sent, unless it is a stream.
func heldBody(c fiber.Ctx) (body []byte, held bool) {
	req := c.Request()
	if req.IsBodyStream() {
		return nil, false
	}
	// fasthttp keeps such a form only in its parsed state. Body would write its fields in a
	// random order, and for names like items[0].id and items[0].n the order counts.
	boundary := string(req.Header.MultipartFormBoundary())
	if boundary != "" && req.Header.ContentLength() > 0 && len(req.Header.ContentEncoding()) == 0 &&
		!c.App().Config().DisablePreParseMultipartForm {
		if body, err := sortedForm(req, boundary); err == nil {
			return body, true
		}
	}
	return req.Body(), true
}

// sortedForm writes a parsed multipart form in the order of its names.
func sortedForm(req *fasthttp.Request, boundary string) ([]byte, error) {
	form, err := req.MultipartForm()
	if err != nil {
		return nil, err
	}
	var pieces []multipart.Form
	for _, name := range slices.Sorted(maps.Keys(form.Value)) {
		pieces = append(pieces, multipart.Form{Value: map[string][]string{name: form.Value[name]}})
	}
	for _, name := range slices.Sorted(maps.Keys(form.File)) {
		pieces = append(pieces, multipart.Form{File: map[string][]*multipart.FileHeader{name: form.File[name]}})
	}
	var body bytes.Buffer
	closing := "--" + boundary + "--\r\n"
	for _, piece := range pieces {
		if err := fasthttp.WriteMultipartForm(&body, &piece, boundary); err != nil {
			return nil, err
		}
		body.Truncate(body.Len() - len(closing))
	}
	body.WriteString(closing)
	return body.Bytes(), nil
}

// isClosed reports whether the server's side of conn is closed, as it is after c.Drop.
func isClosed(conn net.Conn) bool {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	return err != nil || raw.Control(func(uintptr) {}) != nil
}
