// Consumer credits a ledger from a queue that delivers events more than once.
// consumer.go is the part to copy; this file plays the queue and the ledger.
//
//	go run ./examples/consumer
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"

	"github.com/idemkv/idemkv"
)

const events, batchSize = 1000, 100

func main() {
	if err := run(context.Background(), os.Stdout, newLedger()); err != nil {
		log.Fatal(err)
	}
}

// A ledger credits whatever it is sent, and misbehaves for three events.
type ledger struct {
	credits map[string]int
	wasBusy bool
}

func newLedger() *ledger { return &ledger{credits: make(map[string]int)} }

func (l *ledger) credit(_ context.Context, m message) error {
	switch {
	case m.EventID == "evt_7" && !l.wasBusy:
		l.wasBusy = true
		return errBusy
	case m.EventID == "evt_8":
		return errRejected
	}
	l.credits[m.EventID]++
	if m.EventID == "evt_9" {
		return context.DeadlineExceeded // credited, but the answer is lost
	}
	return nil
}

// deliveries returns each event twice, shuffled, and then a reused event ID.
func deliveries() (queue []message) {
	for i := range events {
		m := message{"billing", fmt.Sprintf("evt_%d", i), fmt.Appendf(nil, `{"cents":%d}`, 100+i)}
		queue = append(queue, m, m)
	}
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(queue), func(i, j int) { queue[i], queue[j] = queue[j], queue[i] })
	return append(queue, message{"billing", "evt_1", []byte(`{"cents":999999}`)})
}

func run(ctx context.Context, out io.Writer, l *ledger) error {
	dir, err := os.MkdirTemp("", "idemkv-consumer-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		return err
	}
	defer store.Close()

	counts := make(map[disposition]int)
	for queue := deliveries(); len(queue) > 0; {
		if err := store.Ready(); err != nil {
			return err
		}
		batch := queue[:min(batchSize, len(queue))]
		queue = queue[len(batch):]
		for i, d := range consume(ctx, store, batch, l.credit) {
			if counts[d]++; d == redeliver {
				queue = append(queue, batch[i])
			}
		}
	}

	for _, d := range []disposition{acknowledge, redeliver, deadLetter} {
		fmt.Fprintf(out, "%s: %d\n", d, counts[d])
	}
	fmt.Fprintf(out, "credited: %d of %d events\n", len(l.credits), events)
	for rec, err := range store.Indeterminate(ctx) {
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "to reconcile: %s\n", rec.Key)
	}
	return store.Close()
}
