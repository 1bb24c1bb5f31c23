package idemhttp_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/idemhttp"
)

// throughLossyProxy sends the rig's requests through a TCP proxy that cuts a
// connection about once in oneIn reads, in either direction: before, in the middle
// of, or just after what it has read.
func (g *rig) throughLossyProxy(oneIn int) (cuts *atomic.Int64) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(g, err)
	backend, cuts := strings.TrimPrefix(g.url, "http://"), new(atomic.Int64)
	g.url = "http://" + listener.Addr().String()
	g.Cleanup(func() { assert.NoError(g, listener.Close()) })

	relay := func(from, to net.Conn, random *rand.Rand) {
		defer from.Close()
		defer to.Close()
		buf := make([]byte, 4096)
		for {
			n, err := from.Read(buf)
			if err == nil && random.IntN(oneIn) == 0 {
				cuts.Add(1)
				n, err = []int{0, 0, n / 2, max(n-2, 0), n}[random.IntN(5)], io.EOF
			}
			if _, lost := to.Write(buf[:n]); lost != nil || err != nil {
				return
			}
		}
	}
	go func() {
		for seed := uint64(0); ; seed++ {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", backend)
			if err != nil {
				_ = client.Close()
				continue
			}
			go relay(client, server, rand.New(rand.NewPCG(seed, 1)))
			go relay(server, client, rand.New(rand.NewPCG(seed, 2)))
		}
	}()
	return cuts
}

func TestTenThousandIntentionsTakeEffectOnce(t *testing.T) {
	const intentions = 10_000
	overBoth(t, func(g *rig) {
		var effects sync.Map
		g.serve(idemhttp.Options{RequireKey: true}, func(w http.ResponseWriter, r *http.Request) {
			intention, _ := io.ReadAll(r.Body)
			receipt := fmt.Sprintf("%s was effect %d", intention, g.runs.Load())
			effects.Store(string(intention), receipt)
			fmt.Fprint(w, receipt)
		})
		// One cut of an HTTP/2 connection loses every request on it.
		cuts := g.throughLossyProxy(map[int]int{1: 10, 2: 50}[g.protocol])
		g.use(idemhttp.Transport{MaxRetries: 1000, MinBackoff: 100 * time.Microsecond, MaxBackoff: 5 * time.Millisecond})

		var replays atomic.Int64
		var clients errgroup.Group
		clients.SetLimit(32)
		for i := range intentions {
			clients.Go(func() error {
				c := call{body: fmt.Sprintf(`{"intention":%d}`, i)}
				a := g.try(g.request(c))
				for a.err != nil && a.key != "" { // the body broke off after the transport had returned
					c.key = a.key
					a = g.try(g.request(c))
				}
				if a.replayed {
					replays.Add(1)
				}
				if receipt, _ := effects.Load(c.body); a.err != nil || receipt != a.body {
					return fmt.Errorf("intention %d got %+v, and its effect was %v", i, a, receipt)
				}
				return nil
			})
		}
		require.NoError(g, clients.Wait())
		g.wantRuns(intentions)
		assert.Greater(g, replays.Load(), int64(100), "too few responses were lost to prove anything")
		g.Logf("%d effects, %d connections cut, %d answered by a replay", g.runs.Load(), cuts.Load(), replays.Load())
	})
}
