package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

type statsCommand struct{ target }

func (statsCommand) Help() string {
	return `Counters belong to a process, so only an admin URL has them.

    idemkv stats --json | jq .indeterminate`
}

func (c *statsCommand) Run(ctx context.Context, a *app) error {
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		stats, err := s.Stats(ctx)
		if err != nil {
			return err
		}
		_, hasCounters := s.(*admin.Client)
		if a.JSON && !hasCounters {
			return admin.Encode(os.Stdout, gauges{
				stats.Records, stats.InFlight, stats.Indeterminate, stats.OldestIndeterminate, stats.DiskBytes, stats.IndexBytes, stats.LiveBytes,
			})
		}
		return show(a, stats, func(w io.Writer, stats idemkv.Stats) {
			table := newTable(w)
			defer table.Flush()
			writeGauges(table, &stats)
			if hasCounters {
				writeCounters(table, &stats)
			}
		})
	})
}

// gauges are the part of idemkv.Stats that holds for a whole store. The rest would
// count this command's own calls, and report zero for what the service has seen.
type gauges struct {
	Records             int64         `json:"records"`
	InFlight            int64         `json:"inFlight"`
	Indeterminate       int64         `json:"indeterminate"`
	OldestIndeterminate time.Duration `json:"oldestIndeterminateNanos"`
	DiskBytes           int64         `json:"diskBytes"`
	IndexBytes          int64         `json:"indexBytes"`
	LiveBytes           int64         `json:"liveBytes"`
}

func writeGauges(table io.Writer, s *idemkv.Stats) {
	fmt.Fprintf(table, "records\t%s\n", humanize.Comma(s.Records))
	fmt.Fprintf(table, "in flight\t%s\n", humanize.Comma(s.InFlight))
	fmt.Fprintf(table, "indeterminate\t%s\n", humanize.Comma(s.Indeterminate))
	if s.Indeterminate > 0 {
		fmt.Fprintf(table, "oldest indeterminate\t%v\n", s.OldestIndeterminate.Round(time.Second))
	}
	fmt.Fprintf(table, "disk\t%s\n", formatBytes(s.DiskBytes))
	fmt.Fprintf(table, "index\t%s\n", formatBytes(s.IndexBytes))
}

func writeCounters(table io.Writer, s *idemkv.Stats) {
	fmt.Fprintf(table, "waiting duplicates\t%s\n\nSince the service started, in the process that answered:\n", humanize.Comma(s.Waiters))
	count := func(label string, n uint64) { fmt.Fprintf(table, "%s\t%s\n", label, humanize.Comma(int64(n))) }
	count("claims acquired", s.Claims)
	count("take-overs", s.TakeOvers)
	count("replays", s.Replays)
	count("conflicts", s.Conflicts)
	count("refused as in flight", s.InFlightRefusals)
	count("refused as indeterminate", s.IndeterminateRefusals)
	count("refused as unavailable", s.Unavailable)
	count("completed", s.Completions)
	count("failed", s.Failures)
	count("released", s.Releases)
	count("abandoned", s.Abandons)
	count("voided", s.Voids)
	count("stale completions", s.StaleCompletions)
	count("expired", s.Expired)
	fmt.Fprintf(table, "time in flight\t%s\n", formatQuantiles(s.TimeInFlight))
	fmt.Fprintf(table, "sync latency\t%s\n", formatQuantiles(s.SyncLatency))
}

func formatQuantiles(h idemkv.Histogram) string {
	if h.Count() == 0 {
		return "-"
	}
	return fmt.Sprintf("p50 <= %v, p99 <= %v", h.Quantile(0.5), h.Quantile(0.99))
}

func formatBytes(n int64) string { return humanize.IBytes(uint64(n)) }
