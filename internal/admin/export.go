package admin

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"iter"

	"github.com/idemkv/idemkv/idem"
)

// These verbs let idem.Copy read a store that a running service has open.
const (
	VerbMark   = "mark"
	VerbExport = "export"
)

// ExportType is a stream of exportFrame in encoding/gob, which unlike JSON keeps any bytes as they are.
// Gob passes over fields that its reader lacks, so a new field of idem.Stored needs a new version here.
const ExportType = "application/vnd.idemkv.export.v1"

// An exportFrame is a page, or the sign that no page is missing.
type exportFrame struct {
	Page idem.Page
	End  bool
}

// A MarkRequest holds the argument of idem.Exporter's Mark.
type MarkRequest struct {
	Track bool `json:"track,omitzero"`
}

// Exporter implements Service.
func (l Local) Exporter() (idem.Exporter, error) {
	for store := idem.Store(l.Store); ; {
		switch s := store.(type) {
		case idem.Exporter:
			return s, nil
		case interface{ Unwrap() idem.Store }:
			store = s.Unwrap()
		default:
			return nil, fmt.Errorf("idemkv: %w: the handler's store is no idem.Exporter; give a wrapper the method Unwrap() idem.Store", errors.ErrUnsupported)
		}
	}
}

// Mark serves Client.Mark.
func (l Local) Mark(ctx context.Context, req MarkRequest) (idem.Mark, error) {
	store, err := l.Exporter()
	if err != nil {
		return idem.Mark{}, err
	}
	return store.Mark(ctx, req.Track)
}

// WriteExport serves Client.Export.
func (l Local) WriteExport(ctx context.Context, w io.Writer, span idem.Span) error {
	store, err := l.Exporter()
	if err != nil {
		return err
	}
	frames := gob.NewEncoder(w)
	for page, err := range store.Export(ctx, span) {
		if err == nil {
			err = frames.Encode(exportFrame{Page: page})
		}
		if err != nil {
			return err
		}
	}
	return frames.Encode(exportFrame{End: true})
}

// Exporter implements Service.
func (c *Client) Exporter() (idem.Exporter, error) { return c, nil }

// Mark implements idem.Exporter.
func (c *Client) Mark(ctx context.Context, track bool) (idem.Mark, error) {
	return call[idem.Mark](ctx, c, VerbMark, MarkRequest{track})
}

// Export implements idem.Exporter.
func (c *Client) Export(ctx context.Context, span idem.Span) iter.Seq2[idem.Page, error] {
	return func(yield func(idem.Page, error) bool) {
		err := post(ctx, c, VerbExport, span, ExportType, func(body io.Reader) error {
			for frames := gob.NewDecoder(body); ; {
				var frame exportFrame
				if err := frames.Decode(&frame); err != nil || frame.End || !yield(frame.Page, nil) {
					return unreadable(err)
				}
			}
		})
		if err != nil {
			yield(idem.Page{}, err)
		}
	}
}
