package report

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// Number rounds a figure to whole units and groups its digits.
func Number(value float64) string { return humanize.Comma(int64(math.Round(value))) }

// Markdown returns a table with a row for each figure and a column for each peer.
func (r *Report) Markdown() string {
	var table strings.Builder
	row := func(head string, cell func(Peer) string) {
		fmt.Fprintf(&table, "| %s |", head)
		for _, p := range r.Peers {
			fmt.Fprintf(&table, " %s |", cell(p))
		}
		table.WriteByte('\n')
	}
	row("", Peer.Label)
	row("---", func(Peer) string { return "--:" })
	row("version", func(p Peer) string { return p.Version })
	for i, f := range r.Peers[0].Figures {
		row(fmt.Sprintf("%s (%s)", f.Name, f.Unit), func(p Peer) string { return Number(p.Figures[i].Value) })
	}
	return table.String() + "\n" + r.Conditions() + "\n"
}
