package idem

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
)

// A service that starts on a destination before the final pass would run the missing keys again. So
// a copy to an empty store lists its source in the bookmark unfinishedMark until that pass has
// succeeded, and the store does not open for a service meanwhile. A store that has records already
// may be in use, and a copy must not keep its service from restarting.

const unfinishedMark = "unfinished"

// A Bookmarker is the part of a Portable store that CheckWhole reads.
type Bookmarker interface {
	Bookmark(ctx context.Context, source string) (string, error)
}

// CheckWhole returns ErrPartialCopy if the store was empty when a Copy to it began, and that has had
// no final pass. A Portable store calls it when it opens, unless it opens for a tool.
func CheckWhole(ctx context.Context, store Bookmarker) error {
	sources, err := unfinishedSources(ctx, store)
	if err != nil || len(sources) == 0 {
		return err
	}
	return fmt.Errorf("%w: it waits for the final pass from %q, whose keys could run again; make that pass (in Go, open this store "+
		"with Options.Tool), or do without it: idemkv copy --to STORE --accept-partial", ErrPartialCopy, sources)
}

// AcceptPartialCopy lets a service open dst without a final pass that has succeeded, as when the
// source is lost, or its conflicts have been looked into.
// It does so for every source of dst. The keys that were not copied will run again if they are retried.
func AcceptPartialCopy(ctx context.Context, dst Portable) error {
	sources, err := unfinishedSources(ctx, dst)
	if err != nil || len(sources) == 0 {
		return err
	}
	return setUnfinished(ctx, dst, nil)
}

func unfinishedSources(ctx context.Context, store Bookmarker) (sources []string, err error) {
	text, err := store.Bookmark(ctx, unfinishedMark)
	if err == nil && text != "" && json.Unmarshal([]byte(text), &sources) != nil {
		return []string{"an unknown source"}, nil
	}
	return sources, err
}

func setUnfinished(ctx context.Context, dst Portable, sources []string) error {
	text, _ := json.Marshal(sources) // strings cannot fail
	return dst.SetBookmark(ctx, unfinishedMark, string(text))
}

// ExpectCopy keeps a service from opening dst until the final pass from the store whose Mark.Store is
// source. Copy does that for an empty dst, so this only covers the time between its creation and then.
func ExpectCopy(ctx context.Context, dst Portable, source string) error {
	return noteUnfinished(ctx, dst, source, true)
}

// noteUnfinished also lists the second source of a store that still waits for its first.
func noteUnfinished(ctx context.Context, dst Portable, source string, isEmpty bool) error {
	sources, err := unfinishedSources(ctx, dst)
	if err != nil || !isEmpty && len(sources) == 0 || slices.Contains(sources, source) {
		return err
	}
	return setUnfinished(ctx, dst, append(sources, source))
}

func (c *copier) noteFinished(ctx context.Context) error {
	sources, err := unfinishedSources(ctx, c.dst)
	if i := slices.Index(sources, c.start.Store); i >= 0 {
		return setUnfinished(ctx, c.dst, slices.Delete(sources, i, i+1))
	}
	return err
}
