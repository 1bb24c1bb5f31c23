package storetime

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestClockResumesAfterItsLastStep(t *testing.T) {
	var c Clock
	require.NoError(t, c.Init(nil, thisSystem))
	lastWrite := time.Now().Add(-10 * time.Hour).UnixNano()
	c.Resume(*Timeline{}.stepped(time.Now().UnixNano(), time.Second), lastWrite)
	assert.WithinDuration(t, time.Now(), c.WallOf(c.Now()), 10*time.Minute)
}

func TestTimelineStaysShortAndBoundsItsTimes(t *testing.T) {
	random, line := rand.New(rand.NewPCG(1, 0)), new(Timeline)
	for at := range int64(2 * maxFormerLags) {
		line = line.stepped(10*at, time.Duration(random.Int64N(2000)-1000))
	}
	assert.Len(t, line.FormerLags, maxFormerLags)
	latest := line.wallOf(0)
	for stored := range int64(30 * maxFormerLags) {
		latest = max(latest, line.wallOf(stored))
		require.GreaterOrEqual(t, line.LatestWallUpTo(stored), latest)
	}
}
