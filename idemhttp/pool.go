package idemhttp

import (
	"sync"
	"weak"
)

// maxPooledBytes is the largest body whose buffers are used again.
const maxPooledBytes = 4 << 20

// A weakPool offers values for reuse until the garbage collector next runs. A plain
// sync.Pool keeps them alive through a collection, so after a burst large buffers
// would pile up outside the budget, and raise the collector's target as well.
type weakPool[T any] struct{ pool sync.Pool }

// get returns nil if the pool is empty.
func (p *weakPool[T]) get() *T {
	for {
		pointer, ok := p.pool.Get().(weak.Pointer[T])
		if !ok {
			return nil
		}
		if value := pointer.Value(); value != nil {
			return value
		}
	}
}

func (p *weakPool[T]) put(value *T) {
	p.pool.Put(weak.Make(value)) //nolint:staticcheck // a weak pointer is one word, so Put need not allocate for it
}
