package idemconnect

// This file translates between connect's types and those that are stored.

import (
	"context"
	"errors"
	"net/http"
	"os"
	"slices"
	"strings"

	"connectrpc.com/connect"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

func schemaOf(spec connect.Spec) protoreflect.MethodDescriptor {
	d, _ := spec.Schema.(protoreflect.MethodDescriptor)
	return d
}

// lookup finds a name however it is spelled. Missing a key would leave a call unguarded, or add a second.
func lookup(header http.Header) rpc.Lookup {
	return func(name string) (values []string) {
		for spelled, found := range header {
			if len(spelled) == len(name) && strings.EqualFold(spelled, name) {
				values = append(values, decodeValues(name, found)...)
			}
		}
		return values
	}
}

// decodeValues returns the values as grpc-go would have them. One that is not base64 stays as it is.
func decodeValues(name string, values []string) []string {
	if !strings.HasSuffix(name, rpc.BinarySuffix) {
		return values
	}
	values = slices.Clone(values)
	for i, value := range values {
		if raw, err := connect.DecodeBinaryHeader(value); err == nil {
			values[i] = string(raw)
		}
	}
	return values
}

// collect adds header to md, without what it had before.
func collect(md rpc.Metadata, header, before http.Header) rpc.Metadata {
	for spelled, values := range header {
		if old := before[spelled]; len(old) <= len(values) && slices.Equal(old, values[:len(old)]) {
			values = values[len(old):]
		}
		if md == nil {
			md = rpc.Metadata{}
		}
		name := strings.ToLower(spelled)
		md[name] = append(md[name], decodeValues(name, values)...)
	}
	return md
}

func addMetadata(header http.Header, md rpc.Metadata) {
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, rpc.BinarySuffix) {
				value = connect.EncodeBinaryHeader([]byte(value))
			}
			header.Add(name, value)
		}
	}
}

// asError returns the error that connect sends for err, which is not nil.
func asError(err error) *connect.Error {
	coded, _ := errors.AsType[*connect.Error](err)
	switch {
	case coded != nil:
		return coded
	case errors.Is(err, context.Canceled):
		return connect.NewError(connect.CodeCanceled, err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return connect.NewError(connect.CodeDeadlineExceeded, err)
	}
	return connect.NewError(connect.CodeUnknown, err)
}

// statusOf returns nil if err is nil.
func statusOf(err error) *spb.Status {
	if err == nil {
		return nil
	}
	coded := asError(err)
	st := &spb.Status{Code: int32(coded.Code()), Message: coded.Message()}
	if st.Code == 0 { // an error is never a success
		st.Code = int32(connect.CodeUnknown)
	}
	for _, detail := range coded.Details() {
		st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return st
}

func errorOf(st *spb.Status) *connect.Error {
	coded := connect.NewError(connect.Code(st.Code), errors.New(st.Message))
	for _, packed := range st.Details {
		detail, _ := connect.NewErrorDetail(packed) // which takes an Any as it is
		coded.AddDetail(detail)
	}
	return coded
}
