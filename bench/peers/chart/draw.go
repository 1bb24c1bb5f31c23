package main

import (
	"fmt"
	"image/color"
	"io"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/idemkv/idemkv/bench/peers/internal/report"
)

const (
	columns = 3

	width        vg.Length = 840
	margin       vg.Length = 14
	headerHeight vg.Length = 44
	titleHeight  vg.Length = 44
	barPitch     vg.Length = 14
)

var (
	oursColor       = color.RGBA{R: 0x1f, G: 0x6f, B: 0xd0, A: 0xff}
	peerColor       = color.Gray{Y: 0x98}
	notDurableColor = color.RGBA{R: 0xf0, G: 0xb0, B: 0x60, A: 0xff}
)

func sans(size vg.Length) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size}
}

// drawChart draws a panel of bars for each figure.
func drawChart(svg io.Writer, r *report.Report) error {
	figures := len(r.Peers[0].Figures)
	rows := (figures + columns - 1) / columns
	panels := make([][]*plot.Plot, rows)
	for row := range panels {
		panels[row] = make([]*plot.Plot, columns)
	}
	for i := range figures {
		var err error
		if panels[i/columns][i%columns], err = panel(r.Peers, i, i%columns == 0); err != nil {
			return err
		}
	}

	height := headerHeight + vg.Length(rows)*(titleHeight+vg.Length(len(r.Peers))*barPitch)
	image := vgsvg.New(width, height)
	page := draw.New(image)
	page.SetColor(color.White) // stays legible on a dark page
	page.Fill(page.Path())
	style := text.Style{Color: color.Black, Font: sans(14), Handler: plot.DefaultTextHandler, YAlign: draw.YTop}
	page.FillText(style, vg.Point{X: margin, Y: height - margin}, "idemkv (blue) and its peers")
	style.Font = sans(9)
	page.FillText(style, vg.Point{X: margin, Y: height - margin - 18}, r.Conditions())

	tiles := draw.Tiles{Rows: rows, Cols: columns, PadTop: headerHeight + margin, PadBottom: margin, PadLeft: margin, PadRight: margin, PadX: margin, PadY: margin}
	for row, cells := range plot.Align(panels, tiles, page) {
		for column, cell := range cells {
			if p := panels[row][column]; p != nil {
				p.Draw(cell)
			}
		}
	}
	_, err := image.WriteTo(svg)
	return err
}

// panel draws one figure of every peer, on a linear scale from zero.
func panel(peers []report.Peer, figure int, named bool) (*plot.Plot, error) {
	p := plot.New()
	f, better := peers[0].Figures[figure], "lower"
	if f.Unit == report.RequestsPerSecond {
		better = "higher"
	}
	p.Title.Text = fmt.Sprintf("%s (%s, %s is better)", f.Name, f.Unit, better)
	p.Title.TextStyle.Font, p.Title.Padding = sans(9), 5

	var values plotter.XYLabels
	names, longest := make([]string, len(peers)), 1.0
	for i, peer := range slices.Backward(peers) {
		place, value := len(peers)-1-i, peer.Figures[figure].Value
		bar, err := plotter.NewBarChart(plotter.Values{value}, barPitch*3/4)
		if err != nil {
			return nil, err
		}
		bar.Horizontal, bar.XMin, bar.Color, bar.LineStyle.Width = true, float64(place), colorOf(peer.Identity), 0
		p.Add(bar)
		values.XYs = append(values.XYs, plotter.XY{X: value, Y: float64(place)})
		values.Labels = append(values.Labels, report.Number(value))
		longest = max(longest, value)
		if named {
			names[place] = peer.Label()
		}
	}
	labels, err := plotter.NewLabels(values)
	if err != nil {
		return nil, err
	}
	labels.Offset.X = 3
	for i := range labels.TextStyle {
		labels.TextStyle[i].Font, labels.TextStyle[i].YAlign = sans(8), -0.35
	}
	p.Add(labels)
	p.NominalY(names...)
	p.Y.Tick.Label.Font = sans(9)
	p.HideX()
	p.X.Min, p.X.Max = 0, longest*1.3 // room for the longest bar's number
	return p, nil
}

func colorOf(id report.Identity) color.Color {
	switch {
	case !id.Durable:
		return notDurableColor
	case id.Ours:
		return oursColor
	}
	return peerColor
}
