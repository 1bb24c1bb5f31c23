package workload

import (
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv"
)

// An Outcome is how a Contender answered a request.
type Outcome uint8

// The outcomes.
const (
	Won      Outcome = iota + 1 // claimed, and then completed with the result given
	InFlight                    // refused, because another caller has the key
	Replayed
)

// A Contender is a store under comparison.
type Contender interface {
	// Serve claims the request's key and, if it wins, completes it with result, each
	// durably. A replay returns the caller's own copy of the stored result.
	Serve(ctx context.Context, req idemkv.Request, result []byte) (Outcome, []byte, error)
	Close() error
}

// Engine makes an idemkv engine a Contender.
type Engine struct{ *idemkv.Engine }

// Serve implements Contender.
func (e Engine) Serve(ctx context.Context, req idemkv.Request, result []byte) (Outcome, []byte, error) {
	claim, err := e.Claim(ctx, req)
	switch {
	case err == nil:
		return Won, nil, e.Complete(ctx, claim.Token, idemkv.Result{Body: result})
	case errors.Is(err, idemkv.ErrCompleted):
		return Replayed, claim.Record.Result.Body, nil
	case errors.Is(err, idemkv.ErrInFlight):
		return InFlight, nil, nil
	}
	return 0, nil, err
}

// FirstTime returns the Op that serves request i, which must be new.
func FirstTime(c Contender, results Bytes, size int) Op {
	return func(ctx context.Context, i int) error {
		outcome, _, err := c.Serve(ctx, Request(i), results.Result(i, size))
		if err == nil && outcome != Won {
			return fmt.Errorf("request %d is new, but had outcome %d", i, outcome)
		}
		return err
	}
}

// Replay returns the Op that retries a random one of the requests from first to
// first+n-1, which FirstTime has served.
func Replay(c Contender, results Bytes, size, first, n int) Op {
	var prepared []idemkv.Request // making a request would cost as much as a hot replay
	for i := 0; i < n && n <= 10_000; i++ {
		prepared = append(prepared, Request(first+i))
	}
	return func(ctx context.Context, i int) error {
		pick := int(Mix(uint64(i)) % uint64(n))
		var req idemkv.Request
		if prepared != nil {
			req = prepared[pick]
		} else {
			req = Request(first + pick)
		}
		outcome, body, err := c.Serve(ctx, req, nil)
		if err == nil && (outcome != Replayed || len(body) != size || i%64 == 0 && string(body) != string(results.Result(first+pick, size))) {
			return fmt.Errorf("request %d was not replayed with its result", first+pick)
		}
		return err
	}
}
