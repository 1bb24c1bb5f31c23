package rpc

import (
	"errors"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// replay answers from a settled record.
func (x *exchange[Code]) replay(rec *idem.Record) Answer {
	var answer Answer
	if rec.NoResult {
		answer = x.refuse(resultUnavailable(rec))
	} else if resp, err := x.storedResponse(rec); err != nil {
		answer = x.refuse(resultUnavailable(rec).because(err))
	} else {
		answer = Answer{Instead: &resp, Marks: Metadata{}}
		if frontend.Misleads(rec.State, rec.Steps, defaultOutcomeOf(resp.Status)) {
			answer.mark(MetadataMayHaveActed, "true")
		}
	}
	answer.Marks[MetadataReplayed] = []string{"true"}
	answer.Marks[MetadataOriginalTime] = []string{rec.CreatedAt.UTC().Format(time.RFC3339)}
	if !rec.ExpiresAt.IsZero() {
		answer.Marks[MetadataExpires] = []string{rec.ExpiresAt.UTC().Format(time.RFC3339)}
	}
	if id := rec.OriginalRequestID(); id != "" && frontend.Printable(id) {
		answer.Marks[MetadataOriginalRequestID] = []string{id}
	}
	if answer.Instead.IsError() { // whatever its code, a further try would get the same
		answer.Marks[metadataPushback] = []string{pushbackStop}
	}
	return answer
}

// The errors of protojson can quote the result, so these stand in for them.
var (
	errNotTheReply  = errors.New("the stored result is not the method's response in JSON")
	errAnotherReply = errors.New("the stored result is another method's, and does not say its type")
)

func (x *exchange[Code]) storedResponse(rec *idem.Record) (Response, error) {
	reply, body := typeOf(x.method.Output()).New().Interface(), rec.Result.Body
	// Unless the result is ours, someone who knows nothing of gRPC has settled the record.
	switch {
	case strings.HasPrefix(rec.Result.Type, resultTypePrefix):
		return ParseResult(rec.Result, reply)
	case rec.State == idem.StateFailed:
		return Response{Status: x.schema.foreignFailure(body)}, nil
	case rec.Operation != x.req.Operation:
		return Response{}, errAnotherReply
	case len(body) == 0 && x.method.Output().Fields().Len() == 0:
	case !x.schema.decodeJSON(body, reply):
		return Response{}, errNotTheReply
	}
	return Response{Message: reply}, nil
}

// decodeJSON is strict, or a misspelled field would replay as a receipt for nothing.
func (s schema) decodeJSON(body []byte, m proto.Message) bool {
	return protojson.Unmarshal(body, m) == nil ||
		s.files != nil && protojson.UnmarshalOptions{Resolver: s.types()}.Unmarshal(body, m) == nil
}

// foreignFailure reads a google.rpc.Status in JSON. Any other JSON becomes a detail.
func (s schema) foreignFailure(body []byte) *spb.Status {
	if st := new(spb.Status); s.decodeJSON(body, st) && st.Code > 0 && st.Code <= int32(code.Code_UNAUTHENTICATED) {
		return st
	}
	const text = "the operation has failed"
	if value := new(structpb.Value); s.decodeJSON(body, value) {
		return newStatus(code.Code_FAILED_PRECONDITION, text, value)
	}
	return newStatus(code.Code_FAILED_PRECONDITION, text)
}
