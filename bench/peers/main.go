// Command peers gives idemkv and other stores the same work at the same durability.
// It prints a Markdown table and writes a results file. README.md is the manual.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/idemkv/idemkv/bench/peers/internal/peer"
	"github.com/idemkv/idemkv/bench/peers/internal/report"
	"github.com/idemkv/idemkv/bench/peers/internal/trial"
)

func main() {
	log.SetFlags(0)
	var err error
	if encoded := os.Getenv(orderVariable); encoded != "" {
		err = carryOut(context.Background(), encoded)
	} else {
		err = run(os.Args[1:], os.Stdout)
	}
	if err != nil {
		log.Fatal("peers: ", err)
	}
}

// A plan is what the command line asks for.
type plan struct {
	sizes  report.Sizes
	peers  []string
	rounds int
	out    string
}

func parsePlan(args []string) (p plan, err error) {
	flags := flag.NewFlagSet("peers", flag.ExitOnError)
	quick := flags.Bool("quick", false, "use small sizes, which check the peers but do not rank them")
	only := flags.String("peers", strings.Join(peer.IDs(), ","), "the peers to measure")
	flags.StringVar(&p.out, "out", "peers.json", "the results `file`")
	flags.IntVar(&p.rounds, "rounds", 1, "how often to go through the peers; each figure is the median")
	flags.IntVar(&p.sizes.Keys, "keys", 0, fmt.Sprintf("the keys that each peer is loaded with (default %d)", trial.Full.Keys))
	flags.DurationVar(&p.sizes.Phase, "phase", 0, fmt.Sprintf("the length of the shortest timed phase (default %s)", trial.Full.Phase))
	flags.IntVar(&p.sizes.ArrivalRate, "rate", 0, fmt.Sprintf("arrivals a second in the latency phase (default %d)", trial.Full.ArrivalRate))
	_ = flags.Parse(args) // exits on an error
	if flags.NArg() > 0 {
		return p, fmt.Errorf("%q is not a flag", flags.Arg(0))
	}
	if p.rounds < 1 || p.sizes.Keys < 0 || p.sizes.Phase < 0 || p.sizes.ArrivalRate < 0 || p.sizes.ArrivalRate > 1_000_000 {
		return p, errors.New("-rounds, -keys, -phase and -rate must be positive, and -rate at most a million")
	}
	defaults := trial.Full
	if *quick {
		defaults = trial.Quick
	}
	p.sizes.Keys = cmp.Or(p.sizes.Keys, defaults.Keys)
	p.sizes.Phase = cmp.Or(p.sizes.Phase, defaults.Phase)
	p.sizes.ArrivalRate = cmp.Or(p.sizes.ArrivalRate, defaults.ArrivalRate)
	p.peers = strings.Split(*only, ",")
	for _, id := range p.peers {
		if _, err := peer.Find(id); err != nil {
			return p, err
		}
	}
	return p, nil
}

// run goes on after a peer has failed, so that the others' results are not lost.
func run(args []string, table io.Writer) error {
	p, err := parsePlan(args)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := report.Report{Date: time.Now().Format(time.DateOnly), Sizes: p.sizes, Rounds: p.rounds}
	if r.Machine, err = describeMachine(); err != nil {
		return err
	}
	var failures error
	rounds := map[string][]report.Peer{}
	for _, id := range slices.Repeat(p.peers, p.rounds) {
		began := time.Now()
		measured, err := runIsolated(ctx, order{id, p.sizes})
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s was not measured: %w", id, err))
			continue
		}
		log.Printf("%s took %.1f s", id, time.Since(began).Seconds())
		if rounds[id] = append(rounds[id], measured); len(rounds[id]) == p.rounds {
			r.Peers = append(r.Peers, report.Median(rounds[id]))
		}
	}
	if len(r.Peers) == 0 {
		return failures
	}
	_, err = io.WriteString(table, r.Markdown())
	return errors.Join(failures, err, r.Save(p.out))
}
