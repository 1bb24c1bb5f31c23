package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

type statsCommand struct {
	Scan bool `help:"Read every record, to rank scopes by the bytes that they hold. An admin URL needs backup access too."`
	target
}

func (statsCommand) Help() string {
	return `Counters belong to a process, so only an admin URL has them, and the scopes with the most
conflicts, replays, unknown outcomes and bytes stored in the last one to two hours. A count
that is not known exactly is shown as a range.

    idemkv stats --json | jq .indeterminate
    idemkv stats --scan --store /var/lib/payments/idemkv`
}

func (c *statsCommand) Run(ctx context.Context, a *app) error {
	return c.use(ctx, a, toRead, func(s admin.Service) error {
		stats, err := s.Stats(ctx)
		if err == nil && c.Scan {
			stats.BytesByScope, err = scan(ctx, a, s)
		}
		if err != nil {
			return err
		}
		var text strings.Builder
		table := newTable(&text)
		writeGauges(table, &stats.Stats)
		_, isLocal := s.(admin.Local)
		if !isLocal {
			writeCounters(table, &stats.Stats)
		}
		table.Flush()
		writeRanking(&text, "Records that are indeterminate now", stats.IndeterminateByScope, formatCount)
		if c.Scan {
			writeRanking(&text, "Bytes held", stats.BytesByScope, formatSize)
		} else if isLocal {
			text.WriteString("\nTo rank scopes by the bytes that they hold, add --scan.")
		}
		if !isLocal {
			writeRecent(&text, stats.Recent)
			return show(a, stats, text.String())
		}
		text.WriteString("\nOnly the service counts conflicts and replays: ask its admin URL.\n")
		return show(a, gauges{
			stats.Records, stats.InFlight, stats.Indeterminate, stats.Quarantined, stats.OldestIndeterminate,
			stats.DiskBytes, stats.IndexBytes, stats.LiveBytes, stats.IndeterminateByScope, stats.BytesByScope,
		}, text.String())
	})
}

func scan(ctx context.Context, a *app, s admin.Service) (*admin.Ranking, error) {
	store, err := s.Exporter()
	if err != nil {
		return nil, err
	}
	bar := a.progress("reading", unknownTotal, progressbar.OptionShowCount())
	defer bar.Close()
	return admin.RankStoredBytes(ctx, store, func(records int) { _ = bar.Add(records) })
}

// gauges are the part of idemkv.Stats that holds for a whole store. The rest would
// count this command's own calls, and report zero for what the service has seen.
type gauges struct {
	Records             int64         `json:"records"`
	InFlight            int64         `json:"inFlight"`
	Indeterminate       int64         `json:"indeterminate"`
	Quarantined         int64         `json:"quarantined"`
	OldestIndeterminate time.Duration `json:"oldestIndeterminateNanos"`
	DiskBytes           int64         `json:"diskBytes"`
	IndexBytes          int64         `json:"indexBytes"`
	LiveBytes           int64         `json:"liveBytes"`

	IndeterminateByScope *admin.Ranking `json:"indeterminateByScope"`
	BytesByScope         *admin.Ranking `json:"bytesByScope,omitzero"`
}

func writeGauges(table io.Writer, s *idemkv.Stats) {
	fmt.Fprintf(table, "records\t%s\n", humanize.Comma(s.Records))
	fmt.Fprintf(table, "in flight\t%s\n", humanize.Comma(s.InFlight))
	fmt.Fprintf(table, "indeterminate\t%s\n", humanize.Comma(s.Indeterminate))
	if s.Indeterminate > 0 {
		fmt.Fprintf(table, "oldest indeterminate\t%v\n", s.OldestIndeterminate.Round(time.Second))
	}
	fmt.Fprintf(table, "quarantined\t%s\n", humanize.Comma(s.Quarantined))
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
	count("recoveries from a failed write", s.Recoveries)
	fmt.Fprintf(table, "time in flight\t%s\n", formatQuantiles(s.TimeInFlight))
	fmt.Fprintf(table, "sync latency\t%s\n", formatQuantiles(s.SyncLatency))
}

func formatQuantiles(h idemkv.Histogram) string {
	if h.Count() == 0 {
		return "-"
	}
	return fmt.Sprintf("p50 <= %v, p99 <= %v", h.Quantile(0.5), h.Quantile(0.99))
}

func writeRecent(w io.Writer, top *admin.TopScopes) {
	if top == nil {
		fmt.Fprintln(w, "\nThis service does not rank its recent calls by scope.")
		return
	}
	fmt.Fprintf(w, "\nSince %s, in the process that answered:\n", formatTime(top.Since))
	writeRanking(w, "Conflicts", top.Conflicts, formatCount)
	writeRanking(w, "Replays", top.Replays, formatCount)
	writeRanking(w, "Unknown outcomes", top.UnknownOutcomes, formatCount)
	writeRanking(w, "Bytes stored", top.StoredBytes, formatSize)
}

func formatCount(n uint64) string { return humanize.Comma(int64(n)) }
func formatSize(n uint64) string  { return formatBytes(int64(n)) }

func writeRanking(w io.Writer, title string, r *admin.Ranking, format func(uint64) string) {
	switch {
	case r == nil: // from an older service
		fmt.Fprintf(w, "\n%s: not ranked by this service\n", title)
		return
	case r.Sampled:
		fmt.Fprintf(w, "\n%s: about %s, from a sample\n", title, format(r.Total))
	default:
		fmt.Fprintf(w, "\n%s: %s\n", title, format(r.Total))
	}
	// The scope comes last, so that a long one does not push the counts off the screen.
	table := newTable(w)
	for _, c := range r.Top {
		count := format(c.AtLeast)
		if atMost := format(c.AtMost); atMost != count {
			count += " to " + atMost
		}
		fmt.Fprintf(table, "  %s\t%s\n", count, cell(c.Scope))
	}
	table.Flush()
	if r.OthersAtMost > 0 {
		fmt.Fprintf(w, "  No other scope has more than %s.\n", format(r.OthersAtMost))
	}
}
