package trial

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv/internal/workload"
)

var errWrongReplay = errors.New("the replay is not the result")

// checkReplays retries requests spread evenly from first to end-1, and compares every byte.
func (t *trial) checkReplays(first, end int) error {
	const most = 1000
	n := min(end-first, most)
	_, err := workload.Run(replayCallers, 0, n, func(ctx context.Context, k int) error {
		i := first + k*(end-first)/n
		outcome, stored, err := t.store.Serve(ctx, workload.Request(i), nil)
		if err == nil && (outcome != workload.Replayed || !bytes.Equal(stored, t.result(i))) {
			return fmt.Errorf("request %d: %w", i, errWrongReplay)
		}
		return err
	})
	return err
}

// contend is one caller in a race. A loser may be refused, but not given other bytes.
func (t *trial) contend(ctx context.Context, key int) (won bool, err error) {
	outcome, stored, err := t.store.Serve(ctx, workload.Request(key), t.result(key))
	if outcome == workload.Replayed && !bytes.Equal(stored, t.result(key)) {
		return false, fmt.Errorf("request %d: %w", key, errWrongReplay)
	}
	return outcome == workload.Won, err
}
