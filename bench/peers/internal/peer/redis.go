package peer

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/rueidis"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// redis needs no locks: with appendfsync always, the server syncs before it sends
// any reply of the same turn of its event loop, a reader's included.
type redis struct{ *redisServer }

func openRedis(ctx context.Context, dir string) (*Store, error) {
	server, err := startRedis(ctx, dir)
	if err != nil {
		return nil, err
	}
	version, err := server.info(ctx, "redis_version")
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	r := redis{server}
	return &Store{Contender: r, Version: version, DataDir: dir, Preload: r.preload, Tidy: server.rewriteLog}, nil
}

func (r redis) Serve(ctx context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	ctx = context.WithoutCancel(ctx) // lets a lone caller skip the pipeline's goroutines
	key := rueidis.BinaryString(workload.Key(&req))
	claim := r.client.B().Set().Key(key).Value(rueidis.BinaryString(workload.ClaimedValue(&req))).Nx().Get().Ex(idemkv.DefaultRetention)
	stored, err := r.client.Do(ctx, claim.Build()).AsBytes()
	switch {
	case rueidis.IsRedisNil(err):
		return workload.Won, nil, r.client.Do(ctx, r.completion(key, &req, result)).Error()
	case err != nil:
		return 0, nil, fmt.Errorf("SET NX GET, which needs Redis 7: %w", err)
	}
	return workload.Answer(&req, stored)
}

func (r redis) completion(key string, req *idemkv.Request, result []byte) rueidis.Completed {
	return r.client.B().Set().Key(key).Value(rueidis.BinaryString(workload.CompletedValue(req, result))).Ex(idemkv.DefaultRetention).Build()
}

func (r redis) preload(ctx context.Context, completed Completed) error {
	return inParallel(ctx, completed, func(ctx context.Context, req idemkv.Request, result []byte) error {
		return r.client.Do(ctx, r.completion(rueidis.BinaryString(workload.Key(&req)), &req, result)).Error()
	})
}
