// Package workload holds the requests and the timing code that all benchmarks share, so
// that every store is given the same requests and measured in the same way.
package workload

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/idemkv/idemkv"
)

// ResultSize is the usual size of a result.
const ResultSize = 512

// Mix scrambles an integer, without collisions.
func Mix(x uint64) uint64 {
	x = (x ^ x>>31) * 0xd6e8feb86659fd93
	x = (x ^ x>>29) * 0xa0761d6478bd642f
	return x ^ x>>32
}

// Request returns the i-th request: a random key of 32 characters, a request ID
// of as many, and a fingerprint of its own.
func Request(i int) idemkv.Request {
	var random [64]byte
	for word := range 8 {
		binary.LittleEndian.PutUint64(random[8*word:], Mix(uint64(i+1)<<3|uint64(word)))
	}
	var text [64]byte
	hex.Encode(text[:], random[:32])
	ids := string(text[:])
	return idemkv.Request{
		Scope: "merchant-42", Key: ids[:32], Operation: "POST /v1/loans",
		Fingerprint: idemkv.Fingerprint(random[32:]), RequestID: ids[32:],
	}
}

// Bytes is a supply of results.
type Bytes []byte

// Result returns the i-th result of that size. It must not be changed.
func (b Bytes) Result(i, size int) []byte {
	return b[Mix(uint64(i))%uint64(len(b)-size):][:size:size]
}

const supplyBytes = 8 << 20

// JSON returns text like an API's responses: fixed names and random values.
func JSON() Bytes {
	random := rand.New(rand.NewPCG(1, 2))
	var text []byte
	for len(text) < supplyBytes {
		text = fmt.Appendf(text, `{"id":"ln_%016x","customer":"cus_%016x","amount":%d,"currency":"EUR","status":"approved","created":%d,"trace":"%016x%016x"},`,
			random.Uint64(), random.Uint64(), random.IntN(1e7), 1_700_000_000+random.IntN(1e8), random.Uint64(), random.Uint64())
	}
	return text
}

// Noise returns bytes that do not compress.
func Noise() Bytes {
	noise := make([]byte, supplyBytes)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(noise) // never fails
	return noise
}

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

// ServeThroughDo is Contender.Serve as a user of a database's store would write it.
func ServeThroughDo(ctx context.Context, store idemkv.Store, req idemkv.Request, result []byte) (Outcome, []byte, error) {
	res, replayed, err := idemkv.Do(ctx, store, req, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
		return idemkv.Result{Body: result}, nil
	})
	switch {
	case errors.Is(err, idemkv.ErrInFlight):
		return InFlight, nil, nil
	case replayed:
		return Replayed, res.Body, err
	}
	return Won, nil, err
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
