package mongostore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTheClockMovesOnlyAsFarAsAnAnswerProves(t *testing.T) {
	const trip = 10 * time.Millisecond
	asked := time.Now()
	answered := asked.Add(trip)
	lead := func(r *reading) time.Duration { return r.at(answered).Sub(answered.Round(0)) }
	serverAt := func(lead time.Duration) time.Time { return answered.Round(0).Add(lead) }

	var none *reading
	require.Zero(t, lead(none.corrected(serverAt(-trip/2), asked, answered)))
	require.Equal(t, -time.Hour+trip+time.Millisecond, lead(none.corrected(serverAt(-time.Hour), asked, answered)))
	ahead := none.corrected(serverAt(time.Hour), asked, answered)
	require.Equal(t, time.Hour, lead(ahead))
	require.Equal(t, time.Hour, lead(ahead.corrected(serverAt(time.Hour-time.Second), asked.Add(-5*time.Second), answered)))
}
