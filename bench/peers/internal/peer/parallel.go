package peer

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
)

// inParallel saves enough requests at once for a store to share its syncs among them.
func inParallel(ctx context.Context, completed Completed, save func(context.Context, idemkv.Request, []byte) error) error {
	const workers = 512
	type job struct {
		req    idemkv.Request
		result []byte
	}
	jobs := make(chan job, workers)
	var group errgroup.Group
	for range workers {
		group.Go(func() (err error) {
			for j := range jobs { // drains after an error, so that the sender never blocks
				if err == nil {
					err = save(ctx, j.req, j.result)
				}
			}
			return err
		})
	}
	for req, result := range completed {
		jobs <- job{req, result}
	}
	close(jobs)
	return group.Wait()
}
