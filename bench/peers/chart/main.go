// Command chart draws the results file of the peers command as SVG.
//
//	go run ./chart peers.json peers.svg
package main

import (
	"bytes"
	"errors"
	"log"
	"os"

	"github.com/idemkv/idemkv/bench/peers/internal/report"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal("chart: ", err)
	}
}

func run(args []string) error {
	if len(args) != 2 {
		return errors.New("usage: chart RESULTS.json CHART.svg")
	}
	r, err := report.Load(args[0])
	if err != nil {
		return err
	}
	var svg bytes.Buffer
	if err := drawChart(&svg, r); err != nil {
		return err
	}
	// A browser without the font would fall back on a serif. Arial has the same widths.
	portable := bytes.ReplaceAll(svg.Bytes(), []byte("font-family:Liberation Sans"), []byte("font-family:Liberation Sans,Arial,sans-serif"))
	return os.WriteFile(args[1], portable, 0o644)
}
