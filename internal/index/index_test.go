package index

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func positions(s *Stripe[string], hash uint64) (found []uint64) {
	answer, _ := s.Lookup(hash, Read, nil)
	for _, c := range answer.Candidates {
		found = append(found, c.Position)
	}
	return found
}

func change(s *Stripe[string], hash uint64, c Change) {
	s.Lookup(hash, Reserve, nil)
	s.Commit(hash, c)
}

func TestStripeAgainstAMap(t *testing.T) {
	const tagShift = HashBits - stripeBits - tagBits
	for name, tagOf := range map[string]func(*rand.Rand) uint64{
		"spread":            func(r *rand.Rand) uint64 { return r.Uint64N(1<<12) << (tagBits - 12) },
		"colliding":         func(r *rand.Rand) uint64 { return r.Uint64N(8) << (tagBits - 3) },
		"all at the end":    func(r *rand.Rand) uint64 { return 1<<tagBits - 1 - r.Uint64N(50) },
		"all with tag zero": func(*rand.Rand) uint64 { return 0 },
	} {
		t.Run(name, func(t *testing.T) {
			var s Stripe[string]
			want, random := map[uint64][]uint64{}, rand.New(rand.NewPCG(1, 2))
			for step := range uint64(10_000) {
				hash, pos := tagOf(random)<<tagShift, (step*0x9e3779b1)%(1<<PositionBits-1)+1
				c, growing := Change{To: pos}, step/2500%2 == 0
				if have := want[hash]; len(have) > 0 && (!growing || random.IntN(3) == 0) {
					i := random.IntN(len(have))
					c.From = have[i]
					want[hash] = slices.Delete(have, i, i+1)
					if random.IntN(4) > 0 {
						c.To = 0
					}
				}
				if c.To != 0 {
					want[hash] = append(want[hash], pos)
					slices.Sort(want[hash])
				}
				change(&s, hash, c)
				require.True(t, slices.Equal(want[hash], positions(&s, hash)), "step %d", step)
			}
			for hash, have := range want {
				require.True(t, slices.Equal(have, positions(&s, hash)))
			}
		})
	}
}

func TestBytesPerKeyWhileGrowingAndShrinking(t *testing.T) {
	var s, loaded Stripe[string]
	hashes, random := make([]uint64, 30_000), rand.New(rand.NewPCG(1, 2))
	check := func(s *Stripe[string], keys int) {
		if keys > 2000 {
			require.LessOrEqual(t, s.TableBytes(), 16*keys)
		}
	}
	for i := range hashes {
		hashes[i] = random.Uint64N(1 << HashBits)
		change(&s, hashes[i], Change{To: uint64(i + 1)})
		loaded.Load(hashes[i], uint64(i+1))
		check(&s, i+1)
	}
	require.Equal(t, len(hashes), loaded.FinishLoad())
	check(&loaded, len(hashes))
	for i, hash := range hashes {
		require.Equal(t, Evicted, loaded.Probe(hash, uint64(i+1), true))
		check(&loaded, len(hashes)-i-1)
	}
	assert.Less(t, loaded.TableBytes(), 100)
}

func TestReservedHashIsLeftAlone(t *testing.T) {
	var s Stripe[string]
	change(&s, 7, Change{To: 1})
	s.Remember(7, 1, new("entry"), 5, nil)
	require.Equal(t, "entry", *s.Recent(7))

	found, _ := s.Lookup(7, Reserve, nil)
	require.True(t, found.Reserved)
	found, busy := s.Lookup(7, Reserve, nil)
	require.False(t, found.Reserved)
	s.Remember(7, 1, new("entry"), 5, nil)
	assert.Nil(t, s.Recent(7))
	assert.Equal(t, Unsure, s.Probe(7, 1, true))

	s.Commit(7, Change{From: 1, To: 2})
	<-busy
	s.Remember(7, 1, new("entry"), 5, nil)
	assert.Nil(t, s.Recent(7), "a replaced entry must not enter the cache")
}

func TestCacheKeepsToItsBytes(t *testing.T) {
	var c cache[uint64]
	for hash := range uint64(100) {
		c.put(hash, &hash, int(1+hash*150))
		require.NotNil(t, c.get(hash))
		require.LessOrEqual(t, c.bytes, cacheBytes)
	}
	assert.Nil(t, c.get(90))
}

func TestFilterMissesNothingAndSeldomErrs(t *testing.T) {
	const keys = 50_000
	random := rand.New(rand.NewPCG(1, 1))
	filter, added := make(Filter, FilterSize(keys)), make([]uint32, keys)
	for i := range added {
		added[i] = Local(random.Uint64())
		filter.Add(added[i])
	}
	for _, local := range added {
		require.True(t, filter.MayHold(local))
	}
	wrong := 0
	for range 1_000_000 {
		if filter.MayHold(Local(random.Uint64())) {
			wrong++
		}
	}
	t.Logf("%d false positives in a million", wrong)
	assert.Less(t, wrong, 700)
}
