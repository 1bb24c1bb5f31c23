package mongostore

import (
	"go.mongodb.org/mongo-driver/v2/mongo/writeconcern"

	"github.com/idemkv/idemkv/driver"
)

// WithoutMajority returns o with the write concern w: 1.
func WithoutMajority(o Options) Options {
	o.acknowledge = &writeconcern.WriteConcern{W: 1, Journal: new(true)}
	return o
}

// BackendOf lets a test choose what goes into one group.
func BackendOf(s *Store) driver.Remote { return s.backend }
