package rpc

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
)

// goldenResponses are in stores, so each release must read them.
var goldenResponses = map[string]Response{
	"\x00" + "\x02\x01a\x02\x011\x012\x05b-bin\x01\x01\xff" + "\x01\x03fee\x01\x0230" + "\x00" + "\x12idemkv.pay.Receipt" + "\x0a\x04ch_1": {
		Message: &paypb.Receipt{Id: "ch_1"}, Header: Metadata{"b-bin": {"\xff"}, "a": {"1", "2"}}, Trailer: Metadata{"fee": {"30"}},
	},
	"\x09" + "\x00\x00" + "\x01\x01m\x01\x00" + "\x08declined" + "\x01\x03x/y\x02\x08\x01": {
		Status:    &spb.Status{Code: 9, Message: "declined", Details: []*anypb.Any{{TypeUrl: "x/y", Value: []byte{8, 1}}}},
		ErrorMeta: Metadata{"m": {""}},
	},
}

func requireSameResponse(t *testing.T, want, got Response) {
	t.Helper()
	require.True(t, proto.Equal(want.Message, got.Message) && proto.Equal(want.Status, got.Status))
	for i, md := range []Metadata{want.Header, want.Trailer, want.ErrorMeta} {
		if other := []Metadata{got.Header, got.Trailer, got.ErrorMeta}[i]; len(md)+len(other) > 0 {
			require.Equal(t, md, other)
		}
	}
}

func TestGoldenResponses(t *testing.T) {
	for body, resp := range goldenResponses {
		res, err := resp.Result()
		require.NoError(t, err)
		require.Equal(t, idem.Result{Type: "idemgrpc/1", Body: []byte(body)}, res)
		parsed, err := ParseResult(res, new(paypb.Receipt))
		require.NoError(t, err)
		requireSameResponse(t, resp, parsed)
	}
}

func TestResponsesThatMakeNoSense(t *testing.T) {
	for _, resp := range []Response{{}, {Status: &spb.Status{}}, {Message: &paypb.Receipt{}, Status: &spb.Status{Code: 3}}} {
		_, err := resp.Result()
		require.ErrorIs(t, err, idem.ErrInvalid)
	}
	res, err := Response{Message: &paypb.Item{}}.Result()
	require.NoError(t, err)
	for want, res := range map[error]idem.Result{
		idem.ErrInvalid: res, idem.ErrNewerFormat: {Type: "idemgrpc/2"}, idem.ErrDamaged: {Type: ResultType, Body: res.Body[:8]},
	} {
		_, err := ParseResult(res, new(paypb.Receipt))
		require.ErrorIs(t, err, want)
	}
}

func FuzzParseResult(f *testing.F) {
	for body := range goldenResponses {
		f.Add([]byte(body))
	}
	odd, _ := Response{Status: &spb.Status{Code: math.MinInt32, Message: "\xff"}}.Result()
	f.Add(odd.Body)
	f.Fuzz(func(t *testing.T, body []byte) {
		resp, err := ParseResult(idem.Result{Type: ResultType, Body: body}, new(paypb.Receipt))
		if err != nil {
			return
		}
		res, err := resp.Result()
		require.NoError(t, err)
		again, err := ParseResult(res, new(paypb.Receipt))
		require.NoError(t, err)
		requireSameResponse(t, resp, again)
	})
}
