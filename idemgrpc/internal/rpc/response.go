package rpc

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/wire"
)

// ResultType is the Type of the results that Response.Result returns. The number
// is the version of their layout, which docs/grpc.md describes.
const ResultType = resultTypePrefix + "1"

const resultTypePrefix = "idemgrpc/"

// A Response is what a retry gets. The interceptors store one for each call; so
// can a reconciler, or a handler that settles in its own transaction.
type Response struct {
	// Message is the answer of a call that succeeded.
	Message proto.Message
	// Status is the answer of one that did not. It is nil or OK beside a Message.
	Status *spb.Status
	// Header and Trailer are the handler's metadata. The values of a name
	// that ends in "-bin" are raw bytes, not base64.
	Header, Trailer Metadata
	// ErrorMeta is the Meta of a connect.Error. grpc-go sends it with the trailer.
	ErrorMeta Metadata
}

// IsError reports whether the response is a status other than OK.
func (r Response) IsError() bool { return r.Status.GetCode() != 0 }

// Result returns the response in the form that is stored, which has no credentials,
// such as authorization, and no metadata about one exchange, such as x-request-id.
func (r Response) Result() (idem.Result, error) {
	if r.IsError() == (r.Message != nil) {
		return idem.Result{}, invalid("a Response needs either a Message or a Status that is not OK")
	}
	b := binary.AppendUvarint(make([]byte, 0, 128), uint64(uint32(r.Status.GetCode())))
	for _, md := range []Metadata{r.Header, r.Trailer, r.ErrorMeta} {
		b = appendMetadata(b, forRetries(md))
	}
	if r.IsError() {
		// Field by field, since Marshal refuses a text that is not UTF-8.
		b = binary.AppendUvarint(wire.AppendField(b, r.Status.GetMessage()), uint64(len(r.Status.GetDetails())))
		for _, detail := range r.Status.GetDetails() {
			b = wire.AppendField(wire.AppendField(b, detail.GetTypeUrl()), detail.GetValue())
		}
		return idem.Result{Type: ResultType, Body: b}, nil
	}
	name := r.Message.ProtoReflect().Descriptor().FullName()
	b, err := proto.MarshalOptions{}.MarshalAppend(wire.AppendField(b, string(name)), r.Message)
	if err != nil {
		return idem.Result{}, invalid("a %s cannot be marshalled: %v", name, err) // which names fields, not values
	}
	return idem.Result{Type: ResultType, Body: b}, nil
}

func appendMetadata(b []byte, md Metadata) []byte {
	if b = binary.AppendUvarint(b, uint64(len(md))); len(md) == 0 {
		return b
	}
	for _, name := range slices.Sorted(maps.Keys(md)) {
		b = appendValues(wire.AppendField(b, name), md[name])
	}
	return b
}

func appendValues(b []byte, values []string) []byte {
	b = binary.AppendUvarint(b, uint64(len(values)))
	for _, value := range values {
		b = wire.AppendField(b, value)
	}
	return b
}

var errDamaged = fmt.Errorf("idemgrpc: stored response: %w", idem.ErrDamaged)

// ParseResult is the inverse of Response.Result. It decodes a message into reply, which must
// be of the stored type. A result of another Type is ErrInvalid, or ErrNewerFormat if a
// later release wrote it, and one that does not parse is ErrDamaged.
func ParseResult(res idem.Result, reply proto.Message) (Response, error) {
	switch {
	case reply == nil || !reply.ProtoReflect().IsValid():
		return Response{}, invalid("the message to decode into is nil")
	case !strings.HasPrefix(res.Type, resultTypePrefix):
		return Response{}, invalid("the result's Type is not %s", ResultType)
	case res.Type != ResultType:
		return Response{}, fmt.Errorf("idemgrpc: %w: this release reads only %s", idem.ErrNewerFormat, ResultType)
	}
	in := wire.NewReader(res.Body)
	code := in.Uvarint()
	r := Response{Header: readMetadata(&in), Trailer: readMetadata(&in), ErrorMeta: readMetadata(&in)}
	if code != 0 {
		r.Status = &spb.Status{Code: int32(code), Message: string(in.Field())}
		for n := in.Count(); n > 0 && !in.Bad(); n-- {
			r.Status.Details = append(r.Status.Details, &anypb.Any{TypeUrl: string(in.Field()), Value: slices.Clone(in.Field())})
		}
		if in.Bad() || in.Len() > 0 || code != uint64(uint32(code)) {
			return Response{}, errDamaged
		}
		return r, nil
	}
	stored, wanted := protoreflect.FullName(in.Field()), reply.ProtoReflect().Descriptor().FullName()
	switch {
	case in.Bad() || !stored.IsValid():
		return Response{}, errDamaged
	case stored != wanted: // its bytes might well decode, to something that was never said
		return Response{}, invalid("the stored message is a %s, not a %s", stored, wanted)
	case proto.Unmarshal(in.Rest(), reply) != nil:
		return Response{}, errDamaged
	}
	r.Message = reply
	return r, nil
}

func readMetadata(in *wire.Reader) Metadata {
	n := in.Count()
	if n == 0 {
		return nil
	}
	md := Metadata{}
	for ; n > 0 && !in.Bad(); n-- {
		name, values := string(in.Field()), make([]string, in.Count())
		for i := range values {
			values[i] = string(in.Field())
		}
		md[name] = values
	}
	return forRetries(md) // a later release may know more credentials than the one that stored it
}
