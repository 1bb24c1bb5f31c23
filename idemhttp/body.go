package idemhttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// trustedLength is how much memory a Content-Length can reserve until that many bytes have arrived.
const trustedLength = 1 << 20

// maxPooledBytes keeps one huge request from pinning its buffers.
const maxPooledBytes = 4 << 20

var bodyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// A heldBody is a request's body in pooled memory. The lock keeps a goroutine
// that outlives its handler from reading the next request's bytes.
type heldBody struct {
	mu   sync.Mutex
	buf  *bytes.Buffer // nil once closed
	lent atomic.Int32  // writers that are reading buf, which must not be reused under them
}

// holdBody reads the whole body, so that nothing is claimed for half a request.
func holdBody(w http.ResponseWriter, r *http.Request, limit int64) (*heldBody, *Problem) {
	if r.ContentLength > limit {
		return nil, bodyTooLarge(limit)
	}
	body := &heldBody{buf: bodyBuffers.Get().(*bytes.Buffer)}
	if r.Body == nil {
		return body, nil
	}
	body.buf.Grow(int(min(r.ContentLength, trustedLength)) + bytes.MinRead)
	src := http.MaxBytesReader(w, r.Body, limit)
	if r.ContentLength > trustedLength {
		if _, err := io.CopyN(body.buf, src, trustedLength); err == nil { // src repeats an error below
			body.buf.Grow(int(r.ContentLength-trustedLength) + bytes.MinRead)
		}
	}
	_, err := body.buf.ReadFrom(src)
	if err == nil {
		return body, nil
	}
	_ = body.Close()
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, bodyTooLarge(tooLarge.Limit)
	}
	if errors.Is(err, http.ErrBodyReadAfterClose) {
		return nil, misconfigured(errBodyConsumed)
	}
	return nil, newProblem(CodeBodyUnreadable, "this request did nothing; send it again unchanged")
}

func bodyTooLarge(limit int64) *Problem {
	return newProblem(CodeBodyTooLarge, fmt.Sprintf("the limit is %d bytes", limit))
}

// bytes is valid until the first Read or Close.
func (b *heldBody) bytes() []byte { return b.buf.Bytes() }

func (b *heldBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.buf == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.buf.Read(p)
}

// WriteTo spares io.Copy its copy. It holds no lock while it writes, so that Close
// does not wait for a slow writer.
func (b *heldBody) WriteTo(w io.Writer) (int64, error) {
	b.mu.Lock()
	if b.buf == nil {
		b.mu.Unlock()
		return 0, http.ErrBodyReadAfterClose
	}
	rest := b.buf.Next(b.buf.Len())
	b.lent.Add(1)
	defer b.lent.Add(-1)
	b.mu.Unlock()
	return bytes.NewBuffer(rest).WriteTo(w)
}

func (b *heldBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.buf != nil && b.lent.Load() == 0 && b.buf.Cap() <= maxPooledBytes {
		b.buf.Reset()
		bodyBuffers.Put(b.buf)
	}
	b.buf = nil
	return nil
}
