package idemhttp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net/http"
	"slices"
	"sync"
)

// connectionBytes is about what net/http holds for a request while it waits for the body:
// a goroutine's stack, two buffers and the headers. It is counted for a request that
// declares a large body, so that senders of nothing but headers are limited too.
const connectionBytes = 32 << 10

// A bodyBuffer holds one request's body. It doubles as bytes arrive, whatever length was
// declared, so it is never more than twice as large as a body that has outgrown first.
type bodyBuffer struct {
	data  []byte  // the body so far, in first or in grown
	grown *[]byte // nil while the body fits in first
	next  [1]byte // the byte that shows that a full buffer must grow
	first [tinyBytes]byte
}

var (
	bodyBuffers = sync.Pool{New: func() any { return new(bodyBuffer) }}
	// grownBuffers[i] has buffers of 1<<i bytes. They save a tenth of the time that the
	// replay of a large request takes.
	grownBuffers = make([]weakPool[[]byte], bits.Len(maxPooledBytes))
)

// readBody reads the whole body into x.body, so that nothing is claimed for half a request.
func (x *exchange) readBody(buffer *bodyBuffer) *Problem {
	if x.r.ContentLength > x.MaxBodyBytes {
		return bodyTooLarge(x.MaxBodyBytes)
	}
	if x.chain != nil {
		if x.body, x.held = x.chain.Body(); int64(len(x.body)) > x.MaxBodyBytes {
			return bodyTooLarge(x.MaxBodyBytes)
		}
	}
	if x.held || x.r.Body == nil {
		return nil
	}
	err := x.fill(buffer)
	if err == nil {
		x.body = slices.Clip(buffer.data) // beyond it lie an earlier request's bytes
		return nil
	}
	if errors.Is(err, errOverBudget) {
		if x.r.ProtoMajor == 1 { // or net/http would wait for more of the body before it answers
			x.w.Header().Set("Connection", "close")
		}
		return overloaded()
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return bodyTooLarge(tooLarge.Limit)
	}
	if errors.Is(err, http.ErrBodyReadAfterClose) {
		return misconfigured(errBodyConsumed)
	}
	return newProblem(CodeBodyUnreadable, "this request did nothing; send it again unchanged")
}

// fill reads the body to its end, and asks the budget each time that b must grow.
func (x *exchange) fill(b *bodyBuffer) error {
	ctx, declared := x.r.Context(), x.r.ContentLength
	if declared > smallBytes && !x.memory.take(ctx, connectionBytes, declared) {
		return errOverBudget
	}
	src := http.MaxBytesReader(x.w, x.r.Body, x.MaxBodyBytes)
	b.data = b.first[:0]
	var n int
	var err error
	for counted := int64(0); err == nil; {
		if len(b.data) < cap(b.data) {
			n, err = src.Read(b.data[len(b.data):cap(b.data)])
			b.data = b.data[:len(b.data)+n]
		} else if n, err = src.Read(b.next[:]); n > 0 {
			size := nextSize(int64(len(b.data)), declared, x.MaxBodyBytes)
			if !x.memory.take(ctx, size-counted, max(size, declared)) {
				return errOverBudget
			}
			counted = size
			b.grow(int(size))
			b.data = append(b.data, b.next[0])
		}
	}
	if err == io.EOF { // not errors.Is: an error that only wraps EOF is a body that broke off
		return nil
	}
	return err
}

// nextSize returns the size of the buffer that follows a full one.
func nextSize(full, declared, limit int64) int64 {
	switch {
	case 2*full <= maxPooledBytes: // the pools have only powers of two
		return 2 * full
	case declared > full: // behind a decompressor, a body can be longer than declared
		return min(2*full, declared)
	}
	return min(2*full, limit)
}

// grow moves the body to a buffer of size bytes.
func (b *bodyBuffer) grow(size int) {
	var larger *[]byte
	if size <= maxPooledBytes {
		larger = poolOf(size).get()
	}
	if larger == nil {
		larger = new(make([]byte, 0, size))
	}
	data := append(*larger, b.data...)
	b.reset()
	b.data, b.grown = data, larger
}

// reset lets go of the body, whose memory another request may then use.
func (b *bodyBuffer) reset() {
	if b.grown != nil && cap(*b.grown) <= maxPooledBytes {
		poolOf(cap(*b.grown)).put(b.grown)
	}
	b.data, b.grown = nil, nil
}

func poolOf(size int) *weakPool[[]byte] { return &grownBuffers[bits.TrailingZeros(uint(size))] }

// withBody returns a copy of r whose body is unread. cleanUp does for the copy what net/http
// does for its own Request: it closes the body, and removes a parsed form's temporary files.
func withBody(ctx context.Context, r *http.Request, body []byte) (own *http.Request, cleanUp func()) {
	held := &heldBody{rest: bytes.NewReader(body)}
	own = r.WithContext(ctx)
	own.Body = held
	return own, func() {
		_ = held.Close()
		if own.MultipartForm != nil && own.MultipartForm != r.MultipartForm {
			_ = own.MultipartForm.RemoveAll()
		}
	}
}

// A heldBody is a body in pooled memory. Like net/http's, it cannot be read once it is
// closed. The lock keeps a goroutine that outlives its handler from reading the next request's bytes.
type heldBody struct {
	mu   sync.Mutex
	rest *bytes.Reader // nil once closed
}

func (b *heldBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rest == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.rest.Read(p)
}

func (b *heldBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.rest = nil
	return nil
}

func bodyTooLarge(limit int64) *Problem {
	return newProblem(CodeBodyTooLarge, fmt.Sprintf("the limit is %d bytes", limit))
}
