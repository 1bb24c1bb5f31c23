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
		random, cfg := rand.New(rand.NewPCG(seed, 1)), testConfig(t, 1<<stretchBits-20)
		l, _ := open(t, cfg)
		current := map[int]Position{}
		for range 600 {
			key, stretches := random.IntN(20), l.Stretches()
			switch n := random.IntN(20); {
			case n < 10:
				current[key] = write(t, l, fmt.Sprint(key), current[key])
			case n < 12:
				write(t, l, "", current[key])
				delete(current, key)
			case n < 16:
				require.NoError(t, l.Seal(1))
			case n < 19 && len(stretches) > 1:
				doomed := stretches[random.IntN(len(stretches)-1)].Stretch
				for _, key := range slices.Sorted(maps.Keys(current)) {
					if locate(current[key], l.Oldest()).stretch() == doomed {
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
				require.Len(t, l.Stretches(), len(stretches))
			}
		}
	}
}

func TestMarkersDoNotPileUp(t *testing.T) {
	l, _ := open(t, testConfig(t, firstStretch))
	require.NoError(t, l.Seal(1))
	for stretch := range uint64(50) {
		require.NoError(t, l.Seal(1))
		require.NoError(t, l.Drop(firstStretch+1+stretch, 1))
	}
	assert.Equal(t, 2, l.Stretches()[1].Ends)
}

func TestLongGapTakesSeveralMarkers(t *testing.T) {
	var gaps []gap
	for _, marker := range (gap{7, 2*maxMarkedGap + 1}).appendMarkers(nil) {
		require.True(t, isMarker(marker))
		gaps = append(gaps, gapOf(locate(marker, firstStretch)))
	}
	assert.Equal(t, []gap{{7, maxMarkedGap}, {7 + maxMarkedGap, maxMarkedGap}, {7 + 2*maxMarkedGap, 1}}, gaps)
}

func threeStretches(t *testing.T) (Config, *Log) {
	cfg := testConfig(t, firstStretch)
	l, _ := open(t, cfg)
	for range 2 {
		require.NoError(t, l.Seal(1))
	}
	return cfg, l
}

func TestGapWithoutAMarkerIsDamage(t *testing.T) {
	cfg, l := threeStretches(t)
	require.NoError(t, l.excise(gap{firstStretch + 1, 1}))
	require.NoError(t, l.Close())
	_, err := Open(cfg, func(Item) {})
	assert.ErrorIs(t, err, ErrDamaged)
}

func TestOpenFinishesADropInTheMiddle(t *testing.T) {
	cfg, l := threeStretches(t)
	write(t, l, "", gap{firstStretch + 1, 1}.appendMarkers(nil)[0])
	require.NoError(t, l.Close())
	l, _ = open(t, cfg)
	_, _, err := l.db.Get(frameOf(firstStretch+1, 0).key())
	assert.ErrorIs(t, err, pebble.ErrNotFound)
	assert.NoError(t, l.Verify(firstStretch))
}
