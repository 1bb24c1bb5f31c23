package rpc

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/bufbuild/protocompile"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
)

func tryFingerprint(t testing.TB, m proto.Message, ignore ...string) (idem.Fingerprint, error) {
	p, err := newPlanner(schema{}, ignore)
	require.NoError(t, err)
	return p.fingerprint(m, nil, nil)
}

func fingerprintOf(t testing.TB, m proto.Message, ignore ...string) idem.Fingerprint {
	t.Helper()
	f, err := tryFingerprint(t, m, ignore...)
	require.NoError(t, err)
	return f
}

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	require.NoError(t, err)
	return b
}

func decoded(t testing.TB, b []byte, like proto.Message) proto.Message {
	m := like.ProtoReflect().New().Interface()
	require.NoError(t, proto.Unmarshal(b, m))
	return m
}

// specified is the fingerprint that docs/grpc.md gives a canonical form.
func specified(canonical []byte) idem.Fingerprint {
	return sha256.Sum256(append([]byte("\x16idemgrpc fingerprint 1\x00"), canonical...))
}

// The canonical forms here follow from the specification, and must never change.
func TestCanonicalForms(t *testing.T) {
	const itemURL = "0a11 782f6964656d6b762e7061792e4974656d" // x/idemkv.pay.Item
	for name, c := range map[string]struct{ sent, canonical string }{
		"empty":           {"", ""},
		"order":           {"1005 0a0161", "0a0161 1005"},
		"oneof":           {"4801 1a0163", "1a0163 4801"},
		"defaults":        {"1000 0a00 4800", "4800"},
		"last wins":       {"1001 1002", "1002"},
		"merged":          {"6202 1001 6203 0a0161", "6205 0a0161 1001"},
		"unpacked":        {"4001 4202 0203 4004", "4204 01020304"},
		"string keys":     {"3a06 0a0162 120178 3a04 0a026161", "3a06 0a026161 1200 3a06 0a0162 120178"},
		"number keys":     {"6a0b 08ffffffffffffffffff01 6a03 088002 6a03 088101", "6a05 088101 1200 6a05 088002 1200 6a0d 08ffffffffffffffffff01 1200"},
		"NaN":             {"51 010000000000f8ff 75 0100c07f", "51 000000000000f87f 7204 0000c07f"},
		"unknown":         {"a8068100 a2060178 1005", "1005 a2060178 a80601"},
		"unknown list":    {"a00601 a00602", "a20602 0102"},
		"unknown group":   {"a306 1001 0802 a406", "a306 0802 1001 a406"},
		"wrong wire type": {"0801 0802 0a0161 4101000000000000 00 4001", "0a0161 0801 0802 420101 410100000000000000"},
		"shorter inside":  {"6204 a0068000", "6203 a00600"},
		"Any":             {"5a1c" + itemURL + "1207 3005 3800 0a0161", "5a1a" + itemURL + "1205 0a0161 3005"},
		"Any of defaults": {"5a17" + itemURL + "1202 3000", "5a13" + itemURL},
		"Any unresolved":  {"5a09 0a0178 1204 1001 0802", "5a09 0a0178 1204 0802 1001"},
		"Any of rubbish":  {"5a06 0a0178 1201 ff", "5a06 0a0178 1201 ff"},
	} {
		want, m := specified(unhex(t, c.canonical)), decoded(t, unhex(t, c.sent), new(paypb.ChargeRequest))
		require.Equal(t, want, fingerprintOf(t, m), name)
		require.Equal(t, want, fingerprintOf(t, decoded(t, unhex(t, c.sent), dynamicpb.NewMessage(m.ProtoReflect().Descriptor()))), name)
	}
}

func TestGoldenFingerprints(t *testing.T) {
	p, err := newPlanner(schema{}, nil)
	require.NoError(t, err)
	md := func(name string) []string { return Metadata{"api-version": {"2"}}[name] }
	for want, names := range map[string][]string{
		"9f55c314cd29affc0eb8ace82bc828ffe770710e667f0f69686b48232a113465": nil,
		"c692a28a2845a9e3468b29562634da0f9398e7f07ab0aad29060a451aaaacc71": {"absent", "api-version"},
	} {
		got, err := p.fingerprint(&paypb.ChargeRequest{Order: "order-981", Amount: 1200}, names, md)
		require.NoError(t, err)
		require.Equal(t, want, hex.EncodeToString(got[:]))
	}
}

func randomRequest(rng *rand.Rand, depth int) *paypb.ChargeRequest {
	text := func() string { return strings.Repeat(string(rune('a'+rng.IntN(3))), rng.IntN(3)*rng.IntN(70)) }
	item := func() *paypb.Item { return &paypb.Item{Id: text(), Amount: rng.Int64N(3) - 1} }
	m := &paypb.ChargeRequest{
		Order: text(), Amount: rng.Int64N(3), Rate: []float64{0, 1.5, math.Inf(1)}[rng.IntN(3)],
		Labels: map[string]string{}, ByLine: map[int32]*paypb.Item{},
	}
	for range rng.IntN(4) {
		m.Items, m.Splits = append(m.Items, item()), append(m.Splits, rng.Int32N(400)-200)
		m.Labels[text()], m.ByLine[rng.Int32N(400)-200] = text(), item()
	}
	if rng.IntN(2) == 0 {
		m.Source, m.Capture = &paypb.ChargeRequest_Card{Card: text()}, new(rng.IntN(2) == 0)
	}
	if depth > 0 && rng.IntN(2) == 0 {
		m.Parent = randomRequest(rng, depth-1)
		m.Extra, _ = anypb.New(randomRequest(rng, depth-1))
	}
	return m
}

func TestFingerprintFollowsTheValue(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	seen := map[idem.Fingerprint]proto.Message{}
	for range 500 {
		m := randomRequest(rng, 2)
		text, err := protojson.Marshal(m)
		require.NoError(t, err)
		viaJSON := new(paypb.ChargeRequest)
		require.NoError(t, protojson.Unmarshal(text, viaJSON))
		f := fingerprintOf(t, m)
		require.Equal(t, f, fingerprintOf(t, viaJSON))
		if other, ok := seen[f]; ok {
			require.True(t, proto.Equal(other, viaJSON), "two requests have one fingerprint")
		}
		seen[f] = viaJSON
	}
}

func TestBuildsThatKnowDifferentFieldsAgree(t *testing.T) {
	m := &paypb.ChargeRequest{
		Order: "o", Amount: -5, Source: &paypb.ChargeRequest_Card{Card: "visa"}, SentAt: &timestamppb.Timestamp{Seconds: 9, Nanos: 1},
		Items: []*paypb.Item{{Id: "b"}, {Id: "a", Amount: 2}}, Splits: []int32{3, -1}, Capture: new(false), Rate: 1.5,
		Labels: map[string]string{"b": "1", "aa": "2"},
	}
	sent, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	require.NoError(t, err)
	for _, older := range []proto.Message{
		new(emptypb.Empty),
		compile(t, `syntax = "proto3"; message M { int64 amount = 2; repeated I items = 6; } message I { int64 amount = 6; }`),
		compile(t, `syntax = "proto2"; message M { optional string card = 3; repeated int32 splits = 8; }`),
	} {
		require.Equal(t, fingerprintOf(t, m), fingerprintOf(t, decoded(t, sent, older)))
	}
}

func compile(t *testing.T, source string) proto.Message {
	resolver := &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(map[string]string{"m.proto": source})}
	files, err := (&protocompile.Compiler{Resolver: resolver}).Compile(t.Context(), "m.proto")
	require.NoError(t, err)
	return dynamicpb.NewMessage(files[0].Messages().ByName(protoreflect.Name("M")))
}

func TestGroupsAndHighNumbers(t *testing.T) {
	like := compile(t, `syntax = "proto2"; message M { optional group G = 1 { repeated int32 n = 2; } repeated fixed32 high = 1000; }`)
	require.Equal(t, specified(unhex(t, "0b 120107 0c c23e04 01000000")), fingerprintOf(t, decoded(t, unhex(t, "c53e 01000000 0b 1007 0c"), like)))
}

func TestIgnoredFieldsAreLeftOutEverywhere(t *testing.T) {
	at := func(sentAt *timestamppb.Timestamp) proto.Message {
		inner := &paypb.ChargeRequest{Amount: 1, SentAt: sentAt}
		extra, err := anypb.New(inner)
		require.NoError(t, err)
		return &paypb.ChargeRequest{SentAt: sentAt, Parent: inner, Extra: extra}
	}
	require.Equal(t, fingerprintOf(t, at(nil)), fingerprintOf(t, at(&timestamppb.Timestamp{Seconds: 7}), "idemkv.pay.ChargeRequest.sent_at"))
	require.Equal(t, fingerprintOf(t, &paypb.Item{Id: "i"}), fingerprintOf(t, &paypb.Item{Id: "i", Trace: "t"}, "idemkv.pay.Item.trace"))
}

func TestDepthIsBounded(t *testing.T) {
	for limit, wrap := range map[int]func(*paypb.ChargeRequest) *paypb.ChargeRequest{
		maxDepth - 1: func(m *paypb.ChargeRequest) *paypb.ChargeRequest { return &paypb.ChargeRequest{Parent: m} },
		maxAnyDepth: func(m *paypb.ChargeRequest) *paypb.ChargeRequest {
			extra, _ := anypb.New(m)
			return &paypb.ChargeRequest{Extra: extra}
		},
	} {
		m := &paypb.ChargeRequest{Amount: 1}
		for range limit {
			m = wrap(m)
		}
		fingerprintOf(t, m)
		_, err := tryFingerprint(t, wrap(m))
		require.ErrorIs(t, err, errTooDeep)
	}
}

// FuzzFingerprint checks that each message that decodes has a fingerprint, the same as a dynamic message.
func FuzzFingerprint(f *testing.F) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 8 {
		seed, _ := proto.MarshalOptions{Deterministic: true}.Marshal(randomRequest(rng, 1))
		f.Add(seed)
	}
	p, _ := newPlanner(schema{}, nil)
	f.Fuzz(func(t *testing.T, b []byte) {
		m := new(paypb.ChargeRequest)
		if proto.Unmarshal(b, m) != nil {
			return
		}
		want, err := p.fingerprint(m, nil, nil)
		if err != nil {
			require.ErrorIs(t, err, errTooDeep)
			return
		}
		again, err := proto.Marshal(m)
		require.NoError(t, err)
		got, err := p.fingerprint(decoded(t, again, dynamicpb.NewMessage(m.ProtoReflect().Descriptor())), nil, nil)
		require.NoError(t, err)
		require.Equal(t, want, got)
	})
}

func BenchmarkFingerprint(b *testing.B) {
	p, _ := newPlanner(schema{}, nil)
	m := new(paypb.ChargeRequest)
	for i := range 700 {
		id := fmt.Sprintf("%018d", i)
		m.Items = append(m.Items, &paypb.Item{Id: id, Customer: id, Currency: "eur", Status: "succeeded", Trace: id, Amount: 1200, Created: 1.7e9})
	}
	b.SetBytes(int64(proto.Size(m)))
	b.ReportAllocs()
	for b.Loop() {
		if _, err := p.fingerprint(m, nil, nil); err != nil {
			b.Fatal(err)
		}
	}
}
