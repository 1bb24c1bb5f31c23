package storetest

import (
	"time"

	"github.com/idemkv/idemkv/idem"
)

func (f *fixture) compactIfPossible() {
	f.t.Helper()
	if compacter, ok := f.store.(Compacter); ok {
		f.NoError(compacter.Compact(f.ctx))
	}
}

var compactTests = []test{
	{"keys that nobody reads again are reclaimed, and no others", func(f *fixture) {
		compacter := as[Compacter](f)
		f.putAll(numbered("k", 1200), retainedFor(time.Second))
		f.arrange()
		f.NoError(compacter.Compact(f.ctx))
		if _, ok := f.store.(idem.Operable); ok {
			f.EqualValues(1200, f.stats().Expired)
			f.EqualValues(len(situations), f.stats().Records)
		}
		f.beforeAndAfterReopen(func() {
			for _, s := range situations {
				f.Equal("checkpoint of "+s.key, string(f.refused(s.refusal, s.key).Checkpoint))
			}
			f.inState(idem.StateFree, "k0")
		})
	}},

	{"a key claimed again during a sweep keeps its new record", func(f *fixture) {
		compacter, keys := as[Compacter](f), numbered("k", 1200)
		f.putAll(keys, otherPayload)
		f.advance(retention)
		stop, swept := make(chan struct{}), make(chan error, 1)
		go func() {
			for {
				err := compacter.Compact(f.ctx)
				select {
				case <-stop:
				case <-time.After(5 * time.Millisecond):
					if err == nil {
						continue
					}
				}
				swept <- err
				return
			}
		}()
		f.putAll(keys)
		close(stop)
		f.NoError(<-swept)
		f.reopen()
		for _, key := range keys {
			f.sameTime(f.now(), f.refused(idem.ErrCompleted, key).CreatedAt)
		}
	}},
}
