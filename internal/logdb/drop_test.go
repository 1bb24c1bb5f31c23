package logdb

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestDropsInAnyOrder checks after each reopening that the log holds the current
// entries and no others, while its positions wrap around.
func TestDropsInAnyOrder(t *testing.T) {
	for seed := range uint64(10) {
		random, cfg := rand.New(rand.NewPCG(seed, 1)), testConfig(t, 1<<segmentBits-20)
		l, _ := open(t, cfg)
		current := map[int]Position{}
		for range 600 {
			key, segments := random.IntN(20), l.Segments()
			switch n := random.IntN(20); {
			case n < 10:
				current[key] = write(t, l, fmt.Sprint(key), current[key])
			case n < 12:
				write(t, l, "", current[key])
				delete(current, key)
			case n < 16:
				require.NoError(t, l.Seal(1))
			case n < 19 && len(segments) > 1:
				doomed := segments[random.IntN(len(segments)-1)].Segment
				for _, key := range slices.Sorted(maps.Keys(current)) {
					if locate(current[key], l.Oldest()).segment() == doomed {
						current[key] = write(t, l, fmt.Sprint(key), current[key])
					}
				}
				require.NoError(t, l.Drop(doomed, 1))
				assert.ErrorIs(t, l.Verify(doomed), ErrDropped)
			default:
				require.NoError(t, l.Close())
				var loaded []Position
				l, loaded = open(t, cfg)
				require.ElementsMatch(t, slices.Collect(maps.Values(current)), loaded, "seed %d", seed)
				require.Len(t, l.Segments(), len(segments))
			}
		}
	}
}

func TestMarkersDoNotPileUp(t *testing.T) {
	l, _ := open(t, testConfig(t, firstSegment))
	require.NoError(t, l.Seal(1))
	for segment := range uint64(50) {
		require.NoError(t, l.Seal(1))
		require.NoError(t, l.Drop(firstSegment+1+segment, 1))
	}
	assert.Equal(t, 2, l.Segments()[1].Replaces)
}

func TestLongHoleTakesSeveralMarkers(t *testing.T) {
	var holes []hole
	for _, marker := range (hole{7, 2*maxMarkedHole + 1}).appendMarkers(nil) {
		require.True(t, isMarker(marker))
		holes = append(holes, holeOf(locate(marker, firstSegment)))
	}
	assert.Equal(t, []hole{{7, maxMarkedHole}, {7 + maxMarkedHole, maxMarkedHole}, {7 + 2*maxMarkedHole, 1}}, holes)
}

func threeSegments(t *testing.T) (Config, *Log) {
	cfg := testConfig(t, firstSegment)
	l, _ := open(t, cfg)
	for range 2 {
		require.NoError(t, l.Seal(1))
	}
	return cfg, l
}

func TestHoleWithoutAMarkerIsDamage(t *testing.T) {
	cfg, l := threeSegments(t)
	require.NoError(t, l.excise(hole{firstSegment + 1, 1}.frames()))
	require.NoError(t, l.Close())
	_, err := Open(cfg, func(Item) {})
	assert.ErrorIs(t, err, ErrDamaged)
}

func TestOpenFinishesADropInTheMiddle(t *testing.T) {
	cfg, l := threeSegments(t)
	write(t, l, "", hole{firstSegment + 1, 1}.appendMarkers(nil)[0])
	require.NoError(t, l.Close())
	l, _ = open(t, cfg)
	_, _, err := l.db.Get(frameOf(firstSegment+1, 0).key())
	assert.ErrorIs(t, err, pebble.ErrNotFound)
	assert.NoError(t, l.Verify(firstSegment))
}
