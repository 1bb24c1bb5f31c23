package driver

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// Options are the settings that every store has. The zero value is safe.
type Options struct {
	// Retention is how long a key deduplicates after Complete or Fail. Replays do
	// not extend it. The default is 24 hours, and the limit 100 years.
	Retention time.Duration
	// Lease is how long an attempt stays in flight without a Renew before it is
	// indeterminate. The default is 30 seconds, and the limit a year.
	Lease time.Duration
	// IndeterminateRetention frees a key that has been indeterminate for this long,
	// after which its effect can run a second time. It applies to the attempts that
	// are written while it is set. By default such records never expire.
	IndeterminateRetention time.Duration
	// MaxResultBytes limits Result.Body. The default is 4 MiB, and the limit 256 MiB.
	MaxResultBytes int
	// MaxWaiters limits the claims that wait under Request.Wait. Further ones get
	// ErrInFlight at once. The default is 65,536.
	MaxWaiters int

	// Tool marks an opener that is not the service, such as a repair script. It does not sweep in
	// the background, and it opens a store that would get idem.ErrPartialCopy.
	Tool bool

	// Observer is told of each transition, replay and refusal in this process, on the
	// goroutine of the call and before that returns. It must be quick, and safe for
	// concurrent use.
	Observer func(idem.Event)
	// Logger receives warnings about background work. By default nothing is printed.
	Logger *slog.Logger
	// Now replaces the store's clock, for tests: leases and retention then follow its
	// every step. It must be safe for concurrent use.
	Now func() time.Time
}

// Resolve checks the options, fills in their defaults, and returns the rules that they set.
func (o *Options) Resolve() (idem.Rules, error) {
	rules := idem.Rules{
		Retention: o.Retention, Lease: o.Lease, IndeterminateRetention: o.IndeterminateRetention, MaxResultBytes: o.MaxResultBytes,
	}
	err := rules.Resolve()
	if o.MaxWaiters < 0 {
		err = fmt.Errorf("%w: MaxWaiters is negative", idem.ErrInvalid)
	}
	o.Retention, o.Lease, o.MaxResultBytes = rules.Retention, rules.Lease, rules.MaxResultBytes
	o.MaxWaiters = cmp.Or(o.MaxWaiters, idem.DefaultMaxWaiters)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	return rules, err
}
