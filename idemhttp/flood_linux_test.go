package idemhttp_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemhttp"
)

const (
	// floodedEnv makes the test binary the server of TestFloods.
	floodedEnv = "IDEMHTTP_FLOODED"
	hostBytes  = 512 << 20
)

// TestFloodedServer is the child process. It prints its URL, and serves until its input ends.
func TestFloodedServer(t *testing.T) {
	if os.Getenv(floodedEnv) == "" {
		t.Skip("TestFloods runs this")
	}
	g, mux := newRig(t, 1), http.NewServeMux()
	for route := range floodedRoutes { // each has its own middleware, and all share the default budget
		mux.Handle(fmt.Sprint("POST /", route), g.guard(idemhttp.Options{}, g.numbered))
	}
	mux.HandleFunc("GET /in-use", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, idemhttp.DefaultBudget().InUse()) })
	server := httptest.NewServer(mux)
	defer server.Close()
	fmt.Println(server.URL)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

const floodedRoutes = 16

// startFlooded returns a rig that is only a client of a new child process.
func startFlooded(t *testing.T) (g *rig, pid int) {
	cmd := exec.Command(os.Args[0], "-test.run=^TestFloodedServer$")
	cmd.Env, cmd.Stderr = append(os.Environ(), floodedEnv+"=1", fmt.Sprint("GOMEMLIMIT=", hostBytes)), os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	output := bufio.NewReader(stdout)
	g = &rig{T: t, protocol: 1, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	t.Cleanup(func() {
		_ = stdin.Close()
		rest, _ := io.ReadAll(output)
		assert.NoError(t, cmd.Wait(), "%s", rest)
	})
	line, err := output.ReadString('\n')
	require.NoError(t, err)
	g.url = strings.TrimSpace(line)
	return g, cmd.Process.Pid
}

func peakRSS(t *testing.T, pid int) (size int64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &size)
	require.NoError(t, err)
	return size << 10
}

func underRaceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// A flood is many senders that each declare the largest body, send some of it, and wait.
type flood struct {
	conns            []*net.TCPConn
	sent, answered   sync.WaitGroup
	refused, created atomic.Int64
}

func (g *rig) flood(senders int, part []byte) *flood {
	f := new(flood)
	for i := range senders {
		conn, err := net.Dial("tcp", strings.TrimPrefix(g.url, "http://"))
		require.NoError(g, err)
		g.Cleanup(func() { _ = conn.Close(); f.answered.Wait() })
		f.conns = append(f.conns, conn.(*net.TCPConn))
		f.sent.Go(func() { // a write fails if the sender is refused
			fmt.Fprintf(conn, "POST /%d HTTP/1.1\r\nHost: flooded\r\nIdempotency-Key: flood-%d\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n",
				i%floodedRoutes, i, idemhttp.DefaultMaxBodyBytes)
			_, _ = conn.Write(part)
		})
		f.answered.Go(func() { f.count(g.T, conn) })
	}
	f.sent.Wait()
	return f
}

func (f *flood) count(t *testing.T, conn net.Conn) {
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return // closing a connection with unread bytes resets it, which can overtake the answer
	}
	defer resp.Body.Close()
	var p idemhttp.Problem
	switch {
	case resp.StatusCode == http.StatusCreated:
		f.created.Add(1)
	case json.NewDecoder(resp.Body).Decode(&p) == nil && p.Code != idemhttp.CodeBodyUnreadable:
		assert.Equal(t, idemhttp.CodeOverloaded, p.Code)
		assert.Equal(t, http.StatusServiceUnavailable, resp.StatusCode)
		assert.NotEmpty(t, resp.Header.Get("Retry-After"))
		f.refused.Add(1)
	}
}

// end returns once the server has read all that it wanted, and has answered every sender.
func (f *flood) end() {
	for _, conn := range f.conns {
		_ = conn.CloseWrite()
	}
	f.answered.Wait()
}

func TestFloods(t *testing.T) {
	// No JSON takes more memory to fingerprint than one object with many empty names and one name that is not ASCII.
	costliest := fmt.Appendf(nil, `{%s"é":0}`, strings.Repeat(`"":0,`, idemhttp.DefaultMaxBodyBytes/5-2))
	costliest = append(costliest, bytes.Repeat([]byte(" "), idemhttp.DefaultMaxBodyBytes-len(costliest))...)
	if underRaceDetector() {
		costliest[0] = '!' // fingerprinting it as JSON would take minutes
	}
	for _, c := range []struct {
		name           string
		senders, bytes int
	}{
		{"100 send 1 MiB", 100, 1 << 20},
		{"2000 send headers", 2000, 0},
		{"200 send 31 MiB", 200, 31 << 20},
		{"50 send all", 50, len(costliest)},
	} {
		t.Run(c.name, func(t *testing.T) {
			g, pid := startFlooded(t)
			f := g.flood(c.senders, costliest[:c.bytes])
			assert.Eventually(t, func() bool { return f.refused.Load() > 0 }, time.Minute, time.Millisecond, "nobody is refused")
			for _, size := range []int{100, 4 << 10, 10 << 10, 64 << 10} {
				payment := call{target: "/0", key: strconv.Itoa(size), body: jsonOf(size)}
				first := g.do(payment)
				assert.Equal(t, http.StatusCreated, first.status, "%d bytes during the flood", size)
				g.wantReplay(first, g.do(payment))
			}
			whole := c.bytes == len(costliest)
			if whole { // hanging up would cancel their claims
				f.answered.Wait()
			}
			f.end()
			require.Eventually(t, func() bool {
				return g.do(call{method: http.MethodGet, target: "/in-use"}).body == "0"
			}, time.Minute, time.Millisecond, "the budget is not given back")
			flooded := peakRSS(t, pid)

			last := call{target: "/0", key: "flood-0", body: jsonOf(idemhttp.DefaultMaxBodyBytes)} // whose first try claimed nothing
			if whole {
				assert.Positive(t, f.created.Load(), "the uploads starved each other")
				last.key = "after"
			}
			assert.Equal(t, http.StatusCreated, g.do(last).status)

			peak := peakRSS(t, pid)
			t.Logf("%d refused; peak RSS %d MiB, and %d MiB after a whole body of the largest size", f.refused.Load(), flooded>>20, peak>>20)
			if !underRaceDetector() {
				assert.Less(t, peak, int64(hostBytes))
			}
		})
	}
}
