package idemkv

import "time"

// maintain is the background work of an open store.
func (e *Engine) maintain() {
	tick := time.NewTicker(min(max(e.rules.Retention/32, 20*time.Millisecond), time.Second))
	defer tick.Stop()
	var reported string
	for {
		select {
		case <-tick.C:
		case <-e.life.Done():
			return
		case <-e.dir.disk.Failed():
			e.opts.Logger.Error("idemkv: a write failed, and the store must be reopened", "error", e.dir.disk.Err())
			e.endLife() // releases the waiters
			return
		}
		for i := range e.shards {
			e.checkFreeSpace(&e.shards[i])
		}
		e.clock.watch()
		_, _ = e.refreshDescriptor() // a failure is latched
		if e.opts.tuning.manualCompaction {
			continue
		}
		if err := e.compact(e.life, false); err != nil && e.usable() == nil && err.Error() != reported {
			reported = err.Error()
			e.opts.Logger.Warn("idemkv: compaction failed, and will be retried", "error", err)
		}
	}
}
