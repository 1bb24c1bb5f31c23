package mongostore

import (
	"context"
	"errors"
	"fmt"

	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/topology"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// ErrNotDurable is the error of Open for a deployment that can lose what it has acknowledged.
var ErrNotDurable = errors.New("mongostore: writes are not durable")

// The server's error codes that the store tells apart.
const (
	unauthorized    = 13
	pathNotViable   = 28
	namespaceExists = 48
	uuidMismatch    = 361
	duplicateKey    = 11000
)

func hasCode(err error, code int) bool {
	server, ok := errors.AsType[mongo.ServerError](err)
	return ok && server.HasErrorCode(code)
}

// unavailable gives an error of the Go driver its public kind. If the caller's ctx has
// ended, that is the error.
func unavailable(ctx context.Context, err error) error {
	switch {
	case err == nil, errors.Is(err, idem.ErrUnavailable):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case hasCode(err, uuidMismatch):
		return fmt.Errorf("%w: %w: the collection was dropped or replaced since the store was opened", idem.ErrUnavailable, idem.ErrDamaged)
	}
	_, noServer := errors.AsType[topology.ServerSelectionError](err)
	disconnected := errors.Is(err, mongo.ErrClientDisconnected)
	return &driver.Failure{
		Err:        fmt.Errorf("%w: %s", idem.ErrUnavailable, describe(err)),
		NotWritten: noServer, Permanent: disconnected || hasCode(err, unauthorized),
	}
}

// describe leaves out the server's own words, since they can quote a key or a whole command.
func describe(err error) string {
	if hasCode(err, unauthorized) {
		return "MongoDB answered with error 13 (Unauthorized); the store needs the role readWrite, a copy also clusterMonitor, and its creation through mongos enableSharding"
	}
	if command, ok := errors.AsType[mongo.CommandError](err); ok && command.Code != 0 {
		return fmt.Sprintf("MongoDB answered with error %d (%s)", command.Code, command.Name)
	}
	if write, ok := errors.AsType[mongo.WriteException](err); ok && write.WriteConcernError != nil {
		return fmt.Sprintf("no majority confirmed the write: error %d (%s)", write.WriteConcernError.Code, write.WriteConcernError.Name)
	}
	if server, ok := errors.AsType[mongo.ServerError](err); ok && !mongo.IsNetworkError(err) {
		return fmt.Sprintf("MongoDB answered with the errors %v", server.ErrorCodes())
	}
	return err.Error()
}
