package driver

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// A batcher sends concurrent loads or swaps to a Remote in groups. A group is one round
// trip, and costs about as much as five of its items, so groups must be large. Yet a
// lone caller must wait for nobody.
//
// One worker at a time gathers, while the others' groups are under way. It sets off once
// it has as many items as they do. Callers who come back as soon as they are answered
// thus form two halves, of which one commits while the other is gathered.
type batcher[T item] struct {
	store *Store
	send  func(context.Context, []T) error

	queue     chan *job[T] // nil if the backend is not a Remote
	gathering sync.Mutex
	underWay  atomic.Int64  // jobs that are sent and not answered
	crowded   atomic.Bool   // the last group had more than one job
	answered  chan struct{} // tells the gathering worker that underWay has fallen
}

type item interface{ *Row | *Swap }

// A job is one item on its way through a batcher.
type job[T item] struct {
	ctx    context.Context // once it has ended, the job is not sent
	queued time.Time
	item   T
	size   int
	done   chan struct{} // closed when item and err are final
	err    error
}

const (
	queueLength   = 1024
	maxGroupBytes = 1 << 20
	// gatherPatience bounds how long a group that is slow or stuck holds up the next.
	gatherPatience = time.Millisecond
)

var errQueuedTooLong = &Failure{Err: fmt.Errorf("%w: earlier calls held this one up for too long", idem.ErrUnavailable), NotWritten: true}

func newBatcher[T item](s *Store, workers int, send func(context.Context, []T) error) *batcher[T] {
	b := &batcher[T]{store: s, send: send}
	if s.remote != nil {
		b.queue, b.answered = make(chan *job[T], queueLength), make(chan struct{}, 1)
		for range workers {
			s.working.Go(b.work)
		}
	}
	return b
}

// do sends an item, and waits for its answer or for the end of ctx.
func (b *batcher[T]) do(ctx context.Context, item T, size int) error {
	j, err := b.submit(ctx, item, size)
	if err == nil {
		err = ctxwait.For(ctx, j.done)
	}
	if err != nil {
		return err
	}
	return j.err
}

// doAll is do for many items at once, and returns the first error.
func (b *batcher[T]) doAll(ctx context.Context, items []T, size func(T) int) error {
	jobs := make([]*job[T], len(items))
	for i, item := range items {
		var err error
		if jobs[i], err = b.submit(ctx, item, size(item)); err != nil {
			return err
		}
	}
	for _, j := range jobs {
		if err := ctxwait.For(ctx, j.done); err != nil {
			return err
		} else if j.err != nil {
			return j.err
		}
	}
	return nil
}

// submit sets an item on its way. If it returns a job, that will be answered.
func (b *batcher[T]) submit(ctx context.Context, item T, size int) (*job[T], error) {
	b.store.closing.RLock()
	defer b.store.closing.RUnlock()
	if err := b.store.usable(ctx); err != nil {
		return nil, err
	}
	j := &job[T]{ctx: ctx, queued: time.Now(), item: item, size: size, done: make(chan struct{})}
	if b.queue == nil {
		j.err = b.send(context.WithoutCancel(ctx), []T{item})
		close(j.done)
		return j, nil
	}
	select {
	case b.queue <- j:
		return j, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (b *batcher[T]) work() {
	for group := b.gather(nil); len(group) > 0; group = b.gather(group[:0]) {
		b.flush(group)
		b.crowded.Store(len(group) > 1)
		b.underWay.Add(-int64(len(group)))
		select {
		case b.answered <- struct{}{}:
		default:
		}
		clear(group)
	}
}

// flush sends the jobs that someone still waits for, and answers all.
func (b *batcher[T]) flush(group []*job[T]) {
	items, sent, now := make([]T, 0, len(group)), make([]*job[T], 0, len(group)), time.Now()
	for _, j := range group {
		if j.err = j.ctx.Err(); j.err == nil && now.Sub(j.queued) > b.store.limits.Timeout {
			j.err = errQueuedTooLong
		}
		if j.err != nil {
			close(j.done)
		} else {
			items, sent = append(items, j.item), append(sent, j)
		}
	}
	if len(sent) == 0 {
		return
	}
	err := b.send(context.Background(), items)
	if err != nil {
		b.store.noteFailure(err)
	}
	for _, j := range sent {
		j.err = err
		close(j.done)
	}
}

// gather appends the next group, and counts it as under way. It is empty only when
// the queue is closed.
func (b *batcher[T]) gather(group []*job[T]) []*job[T] {
	b.gathering.Lock()
	defer b.gathering.Unlock()
	defer func() { b.underWay.Add(int64(len(group))) }()

	var patience <-chan time.Time
	size, mayYield := 0, true
	for len(group) < b.store.limits.Group && size < maxGroupBytes {
		var j *job[T]
		switch {
		case len(group) == 0 || len(b.queue) > 0:
			j = <-b.queue
		case mayYield && b.crowded.Load():
			runtime.Gosched() // to callers who were just answered, and are about to ask again
			mayYield = false
			continue
		case len(group) >= int(b.underWay.Load()):
			return group
		default:
			if patience == nil {
				patience = time.After(gatherPatience)
			}
			select {
			case j = <-b.queue:
			case <-b.answered:
				mayYield = true
				continue
			case <-patience:
			}
		}
		if j == nil {
			break
		}
		group, size = append(group, j), size+j.size
	}
	return group
}
