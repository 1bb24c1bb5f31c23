// Package report is the results file, and its form as a table.
package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"
)

// A Report is one run of the comparison.
type Report struct {
	Date    string  `json:"date"`
	Machine Machine `json:"machine"`
	Sizes   Sizes   `json:"sizes"`
	Rounds  int     `json:"rounds"` // each figure is their median
	Peers   []Peer  `json:"peers"`
}

// A Machine is where a run took place.
type Machine struct {
	CPU        string  `json:"cpu"`
	Cores      int     `json:"cores"`
	Go         string  `json:"go"`
	SyncMicros float64 `json:"sync_us"` // the median of a small write and its fdatasync
}

// Sizes say how much work each peer gets.
type Sizes struct {
	Keys        int           `json:"keys"`
	Phase       time.Duration `json:"phase_ns"`
	ArrivalRate int           `json:"arrivals_per_second"`
}

// An Identity says what a peer is.
type Identity struct {
	ID      string `json:"id"`
	Name    string `json:"name"`
	Ours    bool   `json:"ours"`
	Durable bool   `json:"durable"`
	HTTP    bool   `json:"http"`
}

// Label returns the name, with what sets the peer apart from the others.
func (id Identity) Label() string {
	switch {
	case id.HTTP && !id.Durable:
		return id.Name + " (HTTP, not durable)"
	case id.HTTP:
		return id.Name + " (HTTP)"
	}
	return id.Name
}

// A Peer is one store's results.
type Peer struct {
	Identity
	Version string   `json:"version,omitempty"`
	Keys    int      `json:"keys,omitzero"` // if it got fewer than Sizes.Keys
	Figures []Figure `json:"figures"`
}

// Median returns one peer's rounds as one, with the middle value of each figure.
func Median(rounds []Peer) Peer {
	median := rounds[0]
	median.Figures = slices.Clone(median.Figures)
	values := make([]float64, len(rounds))
	for i := range median.Figures {
		for k, round := range rounds {
			values[k] = round.Figures[i].Value
		}
		slices.Sort(values)
		median.Figures[i].Value = (values[(len(values)-1)/2] + values[len(values)/2]) / 2
	}
	return median
}

// A Figure is one measurement.
type Figure struct {
	Name  string  `json:"name"`
	Unit  Unit    `json:"unit"`
	Value float64 `json:"value"`
}

// A Unit is what a figure counts.
type Unit string

// The units.
const (
	RequestsPerSecond Unit = "requests/s"
	BytesPerKey       Unit = "bytes/key"
	Microseconds      Unit = "µs"
)

// Conditions describes the run in one line.
func (r *Report) Conditions() string {
	keys := Number(float64(r.Sizes.Keys)) + " keys"
	for _, p := range r.Peers {
		if p.Keys > 0 {
			keys += fmt.Sprintf(", %s for %s", Number(float64(p.Keys)), p.Name)
		}
	}
	return fmt.Sprintf("%s; median of %d; %d cores of %s; fdatasync %.0f µs; %s; %s",
		keys, r.Rounds, r.Machine.Cores, r.Machine.CPU, r.Machine.SyncMicros, r.Machine.Go, r.Date)
}

// Save writes the results file.
func (r *Report) Save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

// Load reads a results file, in which every peer has the same figures in the same order.
func Load(path string) (*Report, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var r Report
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if len(r.Peers) == 0 || len(r.Peers[0].Figures) == 0 {
		return nil, errors.New(path + " has no figures")
	}
	for _, p := range r.Peers {
		if !slices.EqualFunc(p.Figures, r.Peers[0].Figures, func(a, b Figure) bool { return a.Name == b.Name }) {
			return nil, fmt.Errorf("%s: %s and %s have different figures", path, p.Name, r.Peers[0].Name)
		}
	}
	return &r, nil
}
