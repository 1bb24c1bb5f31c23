package idemgrpc_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemgrpc"
)

func TestGrpcurl(t *testing.T) {
	t.Parallel()
	grpcurl, err := exec.LookPath("grpcurl")
	if err != nil && os.Getenv("IDEMKV_REQUIRE_SERVERS") != "1" {
		t.Skip("grpcurl is not on PATH")
	}
	require.NoError(t, err)
	for _, s := range stacks[:2] {
		r := s.start(t, idemgrpc.Options{RequireKey: true})
		call := func(method, key, body string) string {
			args := []string{"-plaintext", "-v", "-max-time", "60", "-d", body}
			if s.connectServer { // the other has reflection, which is a stream and gets the key too
				args = append(args, "-import-path", "internal/paypb", "-proto", "pay.proto")
			}
			if key != "" {
				args = append(args, "-H", "Idempotency-Key: "+key)
			}
			out, _ := exec.CommandContext(t.Context(), grpcurl, append(args, r.addr, "idemkv.pay.Payments/"+method)...).CombinedOutput()
			return string(out)
		}
		first := call("Charge", "k", `{"order": "order-981", "amount": 1200}`)
		require.Contains(t, first, `"id": "ch_1"`)
		require.NotContains(t, first, idemgrpc.MetadataReplayed)

		retry := call("Charge", `"k"`, `{"amount": "1200", "order": "order-981", "rate": 0}`)
		require.Contains(t, retry, `"id": "ch_1"`)
		require.Contains(t, retry, "idempotent-replayed: true")
		require.True(t, r.charge("k").replayed(), "from another client")

		require.Contains(t, call("Charge", "k", `{"amount": 1}`), "Code: InvalidArgument")
		require.Contains(t, call("Charge", "", `{}`), "send idempotency-key")
		require.Contains(t, call("ChargeInParts", "l", `{}`), "Code: Unimplemented")
		r.requireRuns(1)
	}
}
