package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEachOrderReachesTheProviderOnce(t *testing.T) {
	var out strings.Builder
	var p provider
	require.NoError(t, run(t.Context(), &out, &p))

	var orders []string
	for _, transfer := range p.transfers {
		orders = append(orders, transfer.Order)
	}
	require.Equal(t, []string{paidOrder, declinedOrder, lostOrder}, orders)
	require.Equal(t, `first attempts
  order-1: provider timed out
  order-2: provider timed out
  order-3: provider timed out
retries, which are not sent
  order-1: idemkv: outcome of the operation is unknown
  order-2: idemkv: outcome of the operation is unknown
  order-3: idemkv: outcome of the operation is unknown
job, too early: {Completed:0 Failed:0 Voided:0 Left:0 Skipped:3}
job, provider down: {Completed:0 Failed:0 Voided:0 Left:3 Skipped:0}
job, provider up: {Completed:1 Failed:1 Voided:1 Left:0 Skipped:0}
retries after reconciliation
  order-1: paid, replayed: true
  order-2: idemkv: operation has failed
  order-3: paid, replayed: false
`, out.String())
}
