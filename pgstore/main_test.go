package pgstore_test

import (
	"testing"

	"github.com/idemkv/idemkv/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }
