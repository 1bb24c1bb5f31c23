package rpc

import (
	"cmp"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

// A schema finds descriptors and types: those of Options.Files, and then those that are compiled in.
type schema struct {
	files *protoregistry.Files // nil finds nothing
}

// find returns the descriptor with that name, or nil if there is none of the kind D.
func find[D protoreflect.Descriptor](s schema, name protoreflect.FullName) D {
	found, err := s.files.FindDescriptorByName(name)
	if err != nil {
		found, _ = protoregistry.GlobalFiles.FindDescriptorByName(name)
	}
	d, _ := found.(D)
	return d
}

// splitMethod takes "/pay.v1.Payments/Charge" apart.
func splitMethod(method string) (service protoreflect.FullName, name protoreflect.Name) {
	before, after, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	return protoreflect.FullName(before), protoreflect.Name(after)
}

func (s schema) method(method string) protoreflect.MethodDescriptor {
	service, name := splitMethod(method)
	if d := find[protoreflect.ServiceDescriptor](s, service); d != nil {
		return d.Methods().ByName(name)
	}
	return nil
}

// describe returns the method's descriptor, which the library may have supplied, or nil.
func (s schema) describe(method string, supplied protoreflect.MethodDescriptor) protoreflect.MethodDescriptor {
	if supplied != nil {
		return supplied
	}
	return s.method(method)
}

// typeOf returns the generated type of d if there is one, so that outer interceptors
// see in a replay what they saw the first time.
func typeOf(d protoreflect.MessageDescriptor) protoreflect.MessageType {
	if generated, err := protoregistry.GlobalTypes.FindMessageByName(d.FullName()); err == nil && generated.Descriptor() == d {
		return generated
	}
	return dynamicpb.NewMessageType(d)
}

// types resolves Any and extensions in JSON.
func (s schema) types() *dynamicpb.Types {
	return dynamicpb.NewTypes(cmp.Or(s.files, protoregistry.GlobalFiles))
}

// readOnlyServices are gRPC's own. Probes send no key, and grpcurl sends its -H to reflection too.
var readOnlyServices = []string{"/grpc.health.", "/grpc.reflection.", "/grpc.channelz."}

// onlyReads reports whether a method is known to have no effect. d can be nil.
func onlyReads(method string, d protoreflect.MethodDescriptor) bool {
	for _, prefix := range readOnlyServices {
		if strings.HasPrefix(method, prefix) {
			return true
		}
	}
	if d == nil {
		return false
	}
	options, _ := d.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}

// A methodSet holds the methods that get keys. Nil stands for all that may have an effect.
type methodSet map[string]bool

// methodSet checks each name, since a misspelled one would silently leave a method unguarded.
func (s schema) methodSet(names []string) (methodSet, error) {
	if len(names) == 0 {
		return nil, nil
	}
	set := methodSet{}
	for _, name := range names {
		switch d := s.method(name); {
		case d == nil || !strings.HasPrefix(name, "/"):
			return nil, invalid("Methods has %q, which is no known method in the form /package.Service/Method", name)
		case d.IsStreamingClient() || d.IsStreamingServer():
			return nil, invalid("Methods has %q, which is a stream", name)
		}
		set[name] = true
	}
	return set, nil
}

func (m methodSet) has(method string, d protoreflect.MethodDescriptor) bool {
	if m == nil {
		return !onlyReads(method, d)
	}
	return m[method]
}
