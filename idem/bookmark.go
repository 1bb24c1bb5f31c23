package idem

import (
	"context"
	"encoding/json"
	"fmt"
	"time"
)

// A bookmark is what the destination keeps of the passes from one source.
type bookmark struct {
	Version int `json:"version"`
	// Destination differs from the store that has the bookmark once that was restored or repaired.
	Destination string `json:"destination"`
	// From is the point up to which the settled records are copied and compared.
	From string `json:"from,omitzero"`
	// To is set while a round is under way, which Resume and Comparing then describe.
	To        string `json:"to,omitzero"`
	Resume    string `json:"resume,omitzero"`
	Comparing bool   `json:"comparing,omitzero"`
	// Open is a digest of the open records that the last final pass copied.
	Open       uint64 `json:"open,omitzero,string"`
	Conflicted bool   `json:"conflicted,omitzero"`
}

const bookmarkVersion = 1

// loadBookmark starts from the beginning unless the destination still has what its bookmark says.
func (c *copier) loadBookmark(ctx context.Context, target *Mark) error {
	text, err := c.dst.Bookmark(ctx, c.start.Store)
	if err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	var last bookmark
	c.bookmark, c.saved = bookmark{Version: bookmarkVersion, Destination: target.Store}, time.Now()
	if json.Unmarshal([]byte(text), &last) != nil || last.Version != bookmarkVersion || last.Destination != target.Store || target.Records == 0 {
		return nil
	}
	if last.From != "" {
		if intact, err := c.holdsSample(ctx, last.From); err != nil || !intact {
			return err
		}
	}
	if c.bookmark.Open = last.Open; !c.opts.Full {
		c.bookmark = last
	}
	return nil
}

// holdsSample compares one page of what earlier passes have copied, in case someone has emptied the destination.
func (c *copier) holdsSample(ctx context.Context, upTo string) (bool, error) {
	for page, err := range c.src.Export(ctx, Span{To: upTo}) {
		if err != nil {
			return false, fmt.Errorf("the source: %w", err)
		}
		if len(page.Records) == 0 {
			continue
		}
		matches, err := c.dst.Import(ctx, page.Records, true)
		if err != nil {
			return false, fmt.Errorf("the destination: %w", err)
		}
		for i, match := range matches {
			if match == MatchLacking && !page.Records[i].isErased() {
				return false, nil
			}
		}
		break
	}
	return true, nil
}

func (c *copier) saveBookmark(ctx context.Context) error {
	text, _ := json.Marshal(c.bookmark) // no field can fail
	if err := c.dst.SetBookmark(ctx, c.start.Store, string(text)); err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	c.saved = time.Now()
	return nil
}
