package idem_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
)

// Without the flag, a retry would resume the record and repeat the steps that the restore has lost.
func TestACopyNeverTakesRestoredFromAnOpenRecord(t *testing.T) {
	now := time.Now()
	plain := idem.Stored{Fence: idem.Fence{1}, Record: idem.Record{State: idem.StateIndeterminate, Attempt: 1, CreatedAt: now, UpdatedAt: now}}
	restored := plain
	restored.Restored, restored.UpdatedAt = true, now.Add(-time.Second) // as pgstore's are marked, which keep their fence
	require.Equal(t, idem.MatchConflict, restored.Match(&plain, now))
	require.Equal(t, idem.MatchConflict, plain.Match(&restored, now))

	restored.Fence, restored.UpdatedAt = idem.Fence{2}, now
	require.Equal(t, idem.MatchConflict, restored.Match(&plain, now))
	for _, plain.Attempt = range []int{1, 2} {
		require.Equal(t, idem.MatchConflict, plain.Match(&restored, now))
	}
}
