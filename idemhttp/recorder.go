package idemhttp

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/felixge/httpsnoop"
)

// A recorder holds a handler's response back until it is stored. Past its limit
// there is nothing to wait for, and it streams.
type recorder struct {
	client http.ResponseWriter
	limit  int
	header http.Header // the handler's own copy, made on first use

	response  Response // Status is zero until the handler answers
	streaming bool
	hijacked  bool
	interim   bool // the handler has just written a 1xx
}

// writer returns what the handler writes to.
func (c *recorder) writer() http.ResponseWriter {
	w := c.client
	if _, wraps := w.(interface{ Unwrap() http.ResponseWriter }); wraps {
		w = controlled{w}
	}
	return httpsnoop.Wrap(w, httpsnoop.Hooks{
		Header:      func(httpsnoop.HeaderFunc) httpsnoop.HeaderFunc { return c.handlerHeader },
		WriteHeader: func(httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc { return c.writeHeader },
		Write:       func(httpsnoop.WriteFunc) httpsnoop.WriteFunc { return c.Write },
		Flush:       func(httpsnoop.FlushFunc) httpsnoop.FlushFunc { return c.flush },
		FlushError: func(httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
			return func() error { c.flush(); return nil }
		},
		ReadFrom: func(httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(src io.Reader) (int64, error) { return io.Copy(c, src) }
		},
		Hijack: func(httpsnoop.HijackFunc) httpsnoop.HijackFunc { return c.hijack },
	})
}

// controlled gives a wrapper the methods that http.ResponseController would
// otherwise find by unwrapping it, behind the recorder's back.
type controlled struct{ http.ResponseWriter }

func (w controlled) Unwrap() http.ResponseWriter { return w.ResponseWriter }
func (w controlled) Flush()                      { _ = http.NewResponseController(w.ResponseWriter).Flush() }
func (w controlled) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (c *recorder) handlerHeader() http.Header {
	if c.header == nil {
		c.header = c.client.Header().Clone()
	} else if c.interim && len(c.header) == 0 {
		// httputil.ReverseProxy empties the header after a 1xx. It means to drop only
		// that response's fields, and not outer middleware's.
		maps.Copy(c.header, c.client.Header().Clone())
	}
	c.interim = false
	return c.header
}

func (c *recorder) writeHeader(status int) {
	switch {
	case status < 100 || status > 999:
		panic(fmt.Sprintf("invalid WriteHeader code %d", status)) // as net/http does
	case c.response.Status != 0:
		return
	case status < 200 && status != http.StatusSwitchingProtocols:
		c.interim = true
		return
	}
	c.response.Status = status
	if c.header != nil {
		c.keepHandlersHeaders()
	}
}

// keepHandlersHeaders records how the handler changed the header. The rest is
// outer middleware's, which sets it afresh for each retry.
func (c *recorder) keepHandlersHeaders() {
	outer, own := c.client.Header(), make(http.Header, len(c.header))
	for name, values := range c.handlerHeader() {
		before, had := outer[name]
		if had && slices.Equal(before, values) {
			continue
		}
		if len(before) > 0 && len(before) < len(values) && slices.Equal(before, values[:len(before)]) {
			values = values[len(before):]
			c.response.extends = append(c.response.extends, name)
		}
		own[name] = slices.Clone(values)
	}
	for name := range outer {
		if _, kept := c.header[name]; !kept {
			own[name] = nil
		}
	}
	c.response.Header = own
}

// Write hides the client's errors: its hanging up must not change what the handler does.
func (c *recorder) Write(p []byte) (int, error) {
	if c.hijacked {
		return 0, http.ErrHijacked
	}
	c.writeHeader(http.StatusOK)
	if !c.streaming && len(c.response.Body)+len(p) > c.limit {
		c.send(false)
		c.streaming, c.response.Body = true, nil
	}
	if c.streaming {
		_, _ = c.client.Write(p)
	} else {
		c.response.Body = append(c.response.Body, p...)
	}
	return len(p), nil
}

func (c *recorder) flush() {
	c.writeHeader(http.StatusOK)
	if c.streaming {
		_ = http.NewResponseController(c.client).Flush()
	}
}

func (c *recorder) hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(c.client).Hijack()
	c.hijacked = c.hijacked || err == nil
	return conn, rw, err
}

// finish completes the response once the handler has returned.
func (c *recorder) finish() {
	c.writeHeader(http.StatusOK)
	trailers := c.response.Header
	if c.streaming {
		trailers = c.client.Header()
	}
	declared := listedNames(c.response.Header["Trailer"])
	for name, values := range c.header {
		if trailers == nil {
			trailers = http.Header{}
			c.response.Header = trailers
		}
		if strings.HasPrefix(name, http.TrailerPrefix) {
			trailers[name] = values
		} else if slices.Contains(declared, name) {
			delete(trailers, name)
			trailers[http.TrailerPrefix+name] = values
		}
	}
}

// hasDeclaredLength reports whether the body is as long as the handler's Content-Length
// says, if that is set. No client could read a replay of one that is not.
func (c *recorder) hasDeclaredLength() bool {
	r := &c.response
	values := r.Header["Content-Length"]
	if len(values) == 0 || r.Status == http.StatusNoContent || r.Status == http.StatusNotModified {
		return true
	}
	declared, err := strconv.ParseUint(values[0], 10, 63)
	return err != nil || declared == uint64(len(r.Body)) // net/http drops a value that is not a length
}

// send gives the client what has been held back.
func (c *recorder) send(stored bool) {
	if c.streaming || c.hijacked {
		return
	}
	c.sendHeader(stored)
	c.response.write(c.client)
}

// sendHeader adds the handler's headers to the client's, and writes nothing yet.
func (c *recorder) sendHeader(stored bool) {
	c.response.setHeader(c.client.Header())
	if !stored {
		c.client.Header().Set(HeaderStored, "false")
	}
}
