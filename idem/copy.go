package idem

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"sync"
	"time"
)

// Copy works in rounds. A round marks the source's present point, copies the settled records that
// were written since the last round's mark, and then reads them once more from both stores to compare
// them. The destination keeps a bookmark of how far that has come, which is thus lost or rolled
// back together with the records that it speaks of.
//
// A settled record is never taken back, so it can be copied while the service runs. An open one can
// vanish, which no export shows. So those are copied last, once the source has stopped changing.

// CopyOptions configures Copy. The zero value is the final pass, for a source that is no longer in use.
type CopyOptions struct {
	// Live is for a source that is still in use. It copies the settled records, and catches up
	// until a round is short. The destination is not whole until a pass without Live has followed.
	Live bool
	// Full goes through all records again, and not only those that have changed since the last pass.
	Full bool
	// Progress, unless it is nil, is called after each page of records.
	Progress func(CopyProgress)
}

// CopyProgress tells how far one reading of the source has come.
type CopyProgress struct {
	// Comparing is set for the reading that checks the copy.
	Comparing bool
	// Done starts at zero with each reading. Total is an estimate, or zero if there is none.
	Done, Total int64
}

// A CopyReport counts what one call of Copy did. A record that was written again meanwhile can count twice.
type CopyReport struct {
	// Copied were written to the destination.
	Copied int64 `json:"copied"`
	// The comparison found each record to be the Same in both stores, Newer in the
	// destination, or one of the Conflicts. The last two were left as they are.
	Same      int64 `json:"same"`
	Newer     int64 `json:"newer"`
	Conflicts int64 `json:"conflicts"`
	// Conflicting names the first thousand of those.
	Conflicting []Identity `json:"-"`
	// Open is how many of the source's records are in flight or indeterminate. A Live pass does not look.
	Open int64 `json:"open"`
	// LastRound is how long the latest changes took. After a Live pass, it estimates the final one.
	LastRound time.Duration `json:"lastRoundNanos"`
}

// An Identity names a record.
type Identity struct{ Scope, Key string }

const (
	maxConflicting = 1000
	// maxClockSkew bounds how much earlier a key can expire in its new store.
	maxClockSkew = time.Minute
	// shortRound is the length of a round with which a Live pass has caught up.
	shortRound = time.Second
	// minWatch is how long a final pass looks for writes to a shared source, such as a forgotten replica's.
	minWatch = time.Second
	// bookmarkEvery is about the work that a killed pass has to repeat.
	bookmarkEvery = time.Second
)

var errSourceInUse = fmt.Errorf("%w: the source is still being written to, so the copy is not whole; "+
	"stop every process that uses it and copy again, or make a live pass", ErrInUse)

// Copy gives dst every live record of src, with its times, expiry, result, checkpoint, steps and token,
// and then compares both. It can be interrupted and repeated: each call goes on where the
// last one for these two stores ended, so a pass after a Live one takes only as long as its changes.
//
// It never replaces a record with an earlier state of it, or with another use of its key. The latter is
// a conflict, whose effect may have run twice. Copy then copies all else and returns ErrConflict, as
// it does from then on until a Full pass finds none. It returns ErrQuarantined while src has
// quarantined records, which it leaves out, and ErrInUse if src changes during a pass that is not Live.
//
// Start using dst only after a pass without Live has returned nil. If dst was empty, it opens only
// with Options.Tool until then; see CheckWhole.
func Copy(ctx context.Context, dst Portable, src Exporter, opts CopyOptions) (CopyReport, error) {
	c := copier{dst: dst, src: src, opts: opts, named: map[Identity]bool{}}
	if err := c.begin(ctx); err != nil {
		return c.report, err
	}
	err := c.copySettled(ctx)
	if err == nil && !opts.Live {
		err = c.copyOpen(ctx)
	} else if err == nil { // a copy from another source that began at the same time can have replaced the note
		err = noteUnfinished(ctx, dst, c.start.Store, false)
	}
	// Also after an interruption, so that the next pass repeats little.
	if saveErr := c.saveBookmark(context.WithoutCancel(ctx)); err != nil || saveErr != nil {
		return c.report, cmp.Or(err, saveErr)
	}
	if err := c.shortcomings(ctx); err != nil || opts.Live {
		return c.report, err
	}
	return c.report, c.noteFinished(ctx)
}

// A copier is one call of Copy.
type copier struct {
	dst  Portable
	src  Exporter
	opts CopyOptions

	start    Mark // of the source
	began    time.Time
	bookmark bookmark
	saved    time.Time
	// firstWrite is the earliest time after start.Now that a record of the source bears.
	firstWrite time.Time

	report CopyReport
	named  map[Identity]bool // report.Conflicting
}

func (c *copier) begin(ctx context.Context) (err error) {
	if c.dst == nil || c.src == nil {
		return fmt.Errorf("%w: a store is nil", ErrInvalid)
	}
	if c.start, err = c.src.Mark(ctx, false); err != nil {
		return fmt.Errorf("the source: %w", err)
	}
	c.began = time.Now()
	target, err := c.dst.Mark(ctx, false)
	if err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	if target.Store == c.start.Store {
		return fmt.Errorf("%w: the source and the destination are the same store", ErrInvalid)
	}
	// This comes early, since a failure would otherwise leave a new store empty and open to a service.
	if err := noteUnfinished(ctx, c.dst, c.start.Store, target.Records == 0); err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	if skew := target.Now.Sub(c.start.Now).Abs(); skew > maxClockSkew+time.Since(c.began) {
		return fmt.Errorf("%w: the clocks of the two stores are %v apart, so keys would expire at the wrong time", ErrInvalid, skew.Round(time.Second))
	}
	if err := c.prepareSource(ctx); err != nil {
		return fmt.Errorf("the source: %w", err)
	}
	if err := c.loadBookmark(ctx, &target); err != nil {
		return err
	}
	return c.saveBookmark(ctx) // a destination that cannot keep it fails before anything is copied
}

// prepareSource refuses one that is itself an unfinished copy, and has that of a Live pass track its changes.
func (c *copier) prepareSource(ctx context.Context) (err error) {
	if store, ok := c.src.(Bookmarker); ok {
		err = CheckWhole(ctx, store)
	}
	if err == nil && c.opts.Live {
		c.start, err = c.src.Mark(ctx, true)
	}
	return err
}

func (c *copier) copySettled(ctx context.Context) error {
	if c.bookmark.To != "" { // of an interrupted pass, after which the source may have been used
		if err := c.round(ctx, true); err != nil {
			return err
		}
	}
	for mark, before := c.start, time.Duration(0); ; before = c.report.LastRound {
		c.bookmark.To = mark.Point
		err := c.round(ctx, c.opts.Live)
		// Rounds that get no shorter never will: the source is written faster than it is copied.
		if took := c.report.LastRound; err != nil || !c.opts.Live || took < shortRound || before > 0 && took >= before {
			return err
		}
		if mark, err = c.src.Mark(ctx, true); err != nil {
			return fmt.Errorf("the source: %w", err)
		}
	}
}

var errNotKept = fmt.Errorf("idemkv: the destination lacks a record that was copied to it: %w; copying again mends that", ErrDamaged)

// round copies and compares up to bookmark.To, or does what is left of that. Unless the source is
// in use, it compares the records beyond that point too.
func (c *copier) round(ctx context.Context, inUse bool) error {
	b, start := &c.bookmark, time.Now()
	if !b.Comparing {
		if err := c.transfer(ctx, Span{From: b.From, Resume: b.Resume}, false, c.countCopied, &b.Resume); err != nil {
			return err
		}
		b.Comparing, b.Resume = true, ""
	}
	span, visit := Span{From: b.From, Resume: b.Resume}, c.expectCopied
	if inUse {
		span.To, visit = b.To, func(s *Stored, match Match) error {
			if c.countCompared(s, match); match != MatchLacking || s.isErased() { // an erasure since is for the next round
				return nil
			}
			b.Comparing, b.Resume = false, ""
			return errNotKept
		}
	}
	if err := c.transfer(ctx, span, true, visit, &b.Resume); err != nil {
		return err
	}
	b.From, b.To, b.Resume, b.Comparing = b.To, "", "", false
	c.report.LastRound = time.Since(start)
	return nil
}

// copyOpen ends a final pass.
func (c *copier) copyOpen(ctx context.Context) error {
	if c.start.Shared {
		select {
		case <-time.After(minWatch - time.Since(c.began)):
		case <-ctx.Done():
		}
	}
	// This first look writes nothing, so that a source in use leaves no open record behind.
	digest, open, err := c.lookForWrites(ctx)
	if err != nil {
		return err
	}
	visit := c.expectCopied
	if c.report.Open = open; digest != c.bookmark.Open {
		err = c.transfer(ctx, Span{Open: true}, false, c.countCopied, nil)
	} else { // An earlier pass has copied these very records, so whatever differs has happened to them since.
		visit = func(s *Stored, match Match) error {
			if match == MatchLacking || match == MatchConflict {
				match = MatchNewer
			}
			return c.expectCopied(s, match)
		}
	}
	conflicts := c.report.Conflicts
	if err == nil {
		err = c.transfer(ctx, Span{Open: true}, true, visit, nil)
	}
	if err != nil {
		return err
	}
	// A record that was settled after the first look was in neither export.
	if again, _, err := c.lookForWrites(ctx); err != nil || again != digest {
		return cmp.Or(err, errSourceInUse)
	}
	if c.report.Conflicts == conflicts {
		c.bookmark.Open = digest
	}
	return nil
}

// lookForWrites returns an error if the source was written to since the pass began, and otherwise sums up its open records.
func (c *copier) lookForWrites(ctx context.Context) (digest uint64, open int64, err error) {
	if digest, open, err = c.digestOpen(ctx); err != nil {
		return 0, 0, err
	}
	err = c.transfer(ctx, Span{From: c.bookmark.From}, true, func(s *Stored, match Match) error {
		if match == MatchSame || match == MatchNewer { // the round has counted it
			return nil
		}
		return c.expectCopied(s, match)
	}, nil)
	if err == nil {
		err = c.checkUnused(ctx)
	}
	return digest, open, err
}

func (c *copier) digestOpen(ctx context.Context) (digest uint64, open int64, err error) {
	for page, err := range c.src.Export(ctx, Span{Open: true}) {
		if err != nil {
			return 0, 0, fmt.Errorf("the source: %w", err)
		}
		for i := range page.Records {
			s := &page.Records[i]
			c.noteWrite(s)
			state := fmt.Appendf(nil, "%q %q %d %q", s.Scope, s.Key, s.Attempt, s.PackCheckpoint())
			if !s.Restored { // each restore of one backup makes these up anew
				state = fmt.Append(state, s.Fence, s.AttemptID())
			}
			sum := sha256.Sum256(state)
			digest += binary.BigEndian.Uint64(sum[:]) // a sum, since they come in any order
			open++
		}
	}
	return digest, open, nil
}

func (c *copier) noteWrite(s *Stored) {
	if s.UpdatedAt.After(c.start.Now) && (c.firstWrite.IsZero() || s.UpdatedAt.Before(c.firstWrite)) {
		c.firstWrite = s.UpdatedAt
	}
}

// checkUnused returns an error if a record was written since the pass began. A time that is
// still to come does not show that: it is from before the source's clock was set back.
func (c *copier) checkUnused(ctx context.Context) error {
	if c.firstWrite.IsZero() {
		return nil
	}
	mark, err := c.src.Mark(ctx, false)
	if err == nil && !c.firstWrite.After(mark.Now) {
		return errSourceInUse
	}
	return err
}

func (c *copier) countCopied(_ *Stored, match Match) error {
	if match == MatchLacking {
		c.report.Copied++
	}
	return nil
}

func (c *copier) countCompared(s *Stored, match Match) {
	switch id := (Identity{s.Scope, s.Key}); {
	case match == MatchSame:
		c.report.Same++
	case match == MatchNewer:
		c.report.Newer++
	case match == MatchConflict && !c.named[id]:
		c.report.Conflicts++
		if c.bookmark.Conflicted = true; len(c.named) < maxConflicting {
			c.named[id], c.report.Conflicting = true, append(c.report.Conflicting, id)
		}
	}
}

// expectCopied is countCompared for a source that has stopped changing.
func (c *copier) expectCopied(s *Stored, match Match) error {
	if c.countCompared(s, match); match == MatchLacking {
		return errSourceInUse
	}
	return nil
}

// transfer has the destination import or compare a span, and tells visit of each record. If resume
// is not nil, it is a field of the bookmark, and follows the pages that are done.
func (c *copier) transfer(ctx context.Context, span Span, compareOnly bool, visit func(*Stored, Match) error, resume *string) error {
	progress := CopyProgress{Comparing: compareOnly}
	if span == (Span{To: span.To}) {
		progress.Total = c.start.Records
	}
	for page, err := range readAhead(ctx, c.src, span) {
		if err != nil {
			return fmt.Errorf("the source: %w", err)
		}
		matches, err := c.dst.Import(ctx, page.Records, compareOnly)
		if err != nil {
			return fmt.Errorf("the destination: %w", err)
		}
		for i, match := range matches {
			c.noteWrite(&page.Records[i])
			if err := visit(&page.Records[i], match); err != nil {
				return err
			}
		}
		if resume != nil && page.Resume != "" {
			*resume = page.Resume
		}
		if time.Since(c.saved) > bookmarkEvery {
			if err := c.saveBookmark(ctx); err != nil {
				return err
			}
		}
		if progress.Done += int64(len(matches)); c.opts.Progress != nil {
			c.opts.Progress(progress)
		}
	}
	return ctx.Err()
}

// readAhead is src.Export, but reads the next page while the caller works on one.
func readAhead(ctx context.Context, src Exporter, span Span) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		var reader sync.WaitGroup
		defer reader.Wait()
		reading, stop := context.WithCancel(ctx)
		defer stop()
		var failure error
		pages := make(chan Page)
		reader.Go(func() {
			defer close(pages)
			for page, err := range src.Export(reading, span) {
				if failure = err; err != nil {
					return
				}
				select {
				case pages <- page:
				case <-reading.Done():
					failure = reading.Err()
					return
				}
			}
		})
		for page := range pages {
			if !yield(page, nil) {
				return
			}
		}
		if failure != nil {
			yield(Page{}, failure)
		}
	}
}

// shortcomings returns what a pass that has run to its end could not copy.
func (c *copier) shortcomings(ctx context.Context) error {
	end, err := c.src.Mark(ctx, false) // reading the source can have found damage
	if err != nil {
		return fmt.Errorf("the source: %w", err)
	}
	if end.Quarantined > 0 {
		err = fmt.Errorf("idemkv: %d records of the source were not copied, and would run again: they are %w; resolve them there, and copy again",
			end.Quarantined, ErrQuarantined)
	}
	switch {
	case c.report.Conflicts > 0:
		err = errors.Join(err, conflictError(fmt.Sprintf("%d keys were used in both stores, whose records differ and were left as they are", c.report.Conflicts)))
	case c.bookmark.Conflicted:
		err = errors.Join(err, conflictError("an earlier pass found keys that were used in both stores; a full pass names them again"))
	}
	return err
}

// A conflictError is ErrConflict with a text that fits a copy.
type conflictError string

func (e conflictError) Error() string {
	return "idemkv: " + string(e) + "; all other records are copied"
}
func (e conflictError) Unwrap() error { return ErrConflict }
