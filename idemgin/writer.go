package idemgin

import (
	"bufio"
	"cmp"
	"io"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// notWritten is the Size of a Gin response whose header has not been written.
const notWritten = -1

// A writer makes idemhttp's writer a gin.ResponseWriter, since Gin has no constructor for its
// own. Like that one, it holds the status back until the body starts.
type writer struct {
	http.ResponseWriter
	outer  gin.ResponseWriter
	status int // zero until a handler sets it
	size   int
}

func (w *writer) Status() int                 { return cmp.Or(w.status, w.outer.Status()) }
func (w *writer) Size() int                   { return w.size }
func (w *writer) Written() bool               { return w.size != notWritten }
func (w *writer) Pusher() http.Pusher         { return w.outer.Pusher() }
func (w *writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// CloseNotify never fires. If it did, c.Stream would stop early, and half a response be stored.
func (w *writer) CloseNotify() <-chan bool { return nil }

func (w *writer) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.status = status
	}
}

func (w *writer) WriteHeaderNow() {
	if !w.Written() {
		w.status, w.size = w.Status(), 0
		w.ResponseWriter.WriteHeader(w.status)
	}
}

func (w *writer) Write(p []byte) (int, error) {
	w.WriteHeaderNow()
	n, err := w.ResponseWriter.Write(p)
	w.size += n
	return n, err
}

func (w *writer) WriteString(s string) (int, error) {
	w.WriteHeaderNow()
	n, err := io.WriteString(w.ResponseWriter, s)
	w.size += n
	return n, err
}

func (w *writer) Flush() {
	w.WriteHeaderNow()
	_ = http.NewResponseController(w.ResponseWriter).Flush() // Gin's Flush cannot report an error
}

func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.size = max(w.size, 0)
	}
	return conn, rw, err
}
