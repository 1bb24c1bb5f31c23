package admin

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/memstore"
)

func TestUnreadRecordsWidenTheBounds(t *testing.T) {
	store, err := memstore.New(memstore.Options{})
	require.NoError(t, err)
	defer store.Close()
	for i := range 5 {
		claim, err := store.Claim(t.Context(), idem.Request{Scope: "s", Key: strconv.Itoa(i), Fingerprint: idem.KeyOnly})
		require.NoError(t, err)
		_, err = store.Update(t.Context(), claim.Token, idem.Update{Kind: idem.Abandon})
		require.NoError(t, err)
	}
	r, err := Local{Store: store}.rankIndeterminate(t.Context(), 5, 3)
	require.NoError(t, err)
	require.Equal(t, &Ranking{Top: []ScopeCount{{"s", 3, 5}}, OthersAtMost: 2, Total: 5}, r)
}
