package pgstore_test

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/idemkv/idemkv/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var schemas atomic.Int64

func newSchema() string { return fmt.Sprint("test_", schemas.Add(1)) }
