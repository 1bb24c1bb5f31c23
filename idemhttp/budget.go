package idemhttp

import (
	"context"
	"sync"

	"github.com/idemkv/idemkv/internal/host"
)

// A request asks the budget before it allocates, and is refused at once if there is no
// room. Waiting would not do: uploads that each hold a part would wait for one another.
// Three rules keep that fair:
//
//   - A tiny body or result is not counted, so no flood can lock out an ordinary payment.
//   - Large ones may not take the last quarter, which is left for small ones.
//   - The request that holds the most is never refused, and the limit applies to all the
//     others. So one of several competing uploads always finishes, even if it needs more
//     than the whole budget.
//
// What must stay true: used, less what largest holds, is at most limit.

const (
	// tinyBytes is the size of net/http's own read buffer. A body that fits costs much
	// less than its connection, so refusing it would save next to nothing.
	tinyBytes = 4 << 10
	// smallBytes is the most that a small body or result has. A payment with many line items fits.
	smallBytes = 64 << 10
	// reserveDivisor gives the part of a budget that only small bodies and results can take.
	reserveDivisor = 4
	// hostDivisor gives the default budget. The garbage collector doubles it to a quarter
	// of the host, and an engine in the same process takes about half.
	hostDivisor = 8
)

// A Budget limits the memory that concurrent requests hold for their bodies, their
// fingerprints and their replays. A request that finds no room gets 503, and claims nothing.
//
// The one request that holds the most comes on top of the limit, so a body of
// Options.MaxBodyBytes can be served under any budget. A body or a stored response of up
// to 4 KiB is not counted.
//
// It is safe for concurrent use, and any number of middlewares can share one.
type Budget struct {
	limit int64

	mu      sync.Mutex
	used    int64
	largest *account // nil from the end of that request until another asks for memory
}

// NewBudget returns a budget of so many bytes. New refuses one that is not positive.
func NewBudget(bytes int64) *Budget { return &Budget{limit: bytes} }

// DefaultBudget returns the budget of every middleware that has no Options.Budget. It is
// an eighth of the least of GOMEMLIMIT, the cgroup's limit and the machine's memory, as
// they are at the first call.
func DefaultBudget() *Budget { return defaultBudget() }

var defaultBudget = sync.OnceValue(func() *Budget { return NewBudget(host.Memory() / hostDivisor) })

// InUse returns the bytes that requests hold now.
func (b *Budget) InUse() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// An account is what one request holds of a budget. Budget.mu guards it.
type account struct{ held int64 }

// take adds n bytes to a, for a body or result of the given size, if there is room.
func (b *Budget) take(a *account, n, size int64) bool {
	limit := b.limit
	if size > smallBytes {
		limit -= limit / reserveDivisor
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case a == b.largest:
	case b.largest == nil || a.held+n > b.largest.held:
		if b.used-a.held > limit {
			return false
		}
		b.largest = a
	case b.used+n-b.largest.held > limit:
		return false
	}
	a.held += n
	b.used += n
	return true
}

func (b *Budget) give(a *account, n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	a.held -= n
	b.used -= n
	if a.held == 0 && a == b.largest {
		b.largest = nil
	}
}

// A share is what one exchange holds of a budget. Nested instances of the middleware
// each have a share in the same account, or a request could be crowded out by itself.
type share struct {
	budget  *Budget
	account *account // nil until something is counted
	held    int64
}

// accountKey is the context key of an outer instance's account with a budget.
type accountKey struct{ budget *Budget }

// take asks for n more bytes on behalf of a body or result of the given size. ctx is the request's.
func (s *share) take(ctx context.Context, n, size int64) bool {
	if n == 0 || size <= tinyBytes {
		return true
	}
	if s.account == nil {
		if s.account, _ = ctx.Value(accountKey{s.budget}).(*account); s.account == nil {
			s.account = new(account)
		}
	}
	if !s.budget.take(s.account, n, size) {
		return false
	}
	s.held += n
	return true
}

// shrinkTo gives back all but n bytes.
func (s *share) shrinkTo(n int64) {
	if s.held > n {
		s.budget.give(s.account, s.held-n)
		s.held = n
	}
}

// passOn returns a context in which an inner instance finds the account.
func (s *share) passOn(ctx context.Context) context.Context {
	if s.account == nil {
		return ctx
	}
	return context.WithValue(ctx, accountKey{s.budget}, s.account)
}
