package rpc

import (
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// A planner knows, for each message type, what the canonical form does with its fields.
// Asking the descriptors for each field of each request would cost more than all the rest.
type planner struct {
	schema  schema
	ignored map[protoreflect.FullName]bool
	plans   sync.Map // protoreflect.MessageDescriptor to *plan
}

func newPlanner(s schema, ignore []string) (*planner, error) {
	p := &planner{schema: s, ignored: map[protoreflect.FullName]bool{}}
	for _, name := range ignore {
		field := find[protoreflect.FieldDescriptor](s, protoreflect.FullName(name))
		if field == nil || field.ContainingMessage().IsMapEntry() {
			return nil, invalid("IgnoreFields has %q, which is no known field in the form package.Message.field_name", name)
		}
		if _, err := protoregistry.GlobalTypes.FindExtensionByName(field.FullName()); field.IsExtension() && err != nil {
			return nil, invalid("IgnoreFields has %q, an extension without generated code; clear it in Normalize", name)
		}
		p.ignored[field.FullName()] = true
	}
	return p, nil
}

// A plan has the rules for one message type. The zero plan knows no field.
type plan struct {
	low   []*rule // by number, for the numbers that most fields have
	high  map[protowire.Number]*rule
	isAny bool
	// flatTags marks the one-byte tags of the strings and integers that are kept as they are.
	flatTags [0x80]bool
}

const maxLowNumber = 255

// A rule describes one field that the schema knows.
type rule struct {
	ignored bool
	isMap   bool
	isList  bool           // of numbers, which can be packed
	isFloat bool           // or double
	wire    protowire.Type // of one value
	nested  func() *plan   // nil unless the value is a message; lazy, since types can be recursive
}

func (p *plan) rule(number protowire.Number) *rule {
	if int(number) < len(p.low) {
		return p.low[number]
	}
	return p.high[number]
}

func (p *planner) plan(d protoreflect.MessageDescriptor) *plan {
	if known, ok := p.plans.Load(d); ok {
		return known.(*plan)
	}
	made := &plan{high: map[protowire.Number]*rule{}, isAny: d.FullName() == "google.protobuf.Any"}
	add := func(field protoreflect.FieldDescriptor) {
		number, r := field.Number(), p.rule(field)
		tag, flat := protowire.EncodeTag(number, r.wire), r.wire == protowire.VarintType || r.wire == protowire.BytesType
		if flat && tag < uint64(len(made.flatTags)) {
			made.flatTags[tag] = r.nested == nil && !r.isList && !r.ignored && !made.isAny
		}
		if number > maxLowNumber {
			made.high[number] = r
			return
		}
		made.low = append(made.low, make([]*rule, max(int(number)+1-len(made.low), 0))...)
		made.low[number] = r
	}
	for i := range d.Fields().Len() {
		add(d.Fields().Get(i))
	}
	protoregistry.GlobalTypes.RangeExtensionsByMessage(d.FullName(), func(x protoreflect.ExtensionType) bool {
		add(x.TypeDescriptor())
		return true
	})
	p.plans.Store(d, made)
	return made
}

func (p *planner) rule(field protoreflect.FieldDescriptor) *rule {
	kind := field.Kind()
	r := &rule{
		ignored: p.ignored[field.FullName()],
		isMap:   field.IsMap(),
		isFloat: kind == protoreflect.FloatKind || kind == protoreflect.DoubleKind,
		wire:    wireType(kind),
	}
	r.isList = field.IsList() && isNumber(r.wire)
	if nested := field.Message(); nested != nil {
		r.nested = sync.OnceValue(func() *plan { return p.plan(nested) })
	}
	return r
}

func wireType(kind protoreflect.Kind) protowire.Type {
	switch kind {
	case protoreflect.StringKind, protoreflect.BytesKind, protoreflect.MessageKind:
		return protowire.BytesType
	case protoreflect.GroupKind:
		return protowire.StartGroupType
	case protoreflect.FloatKind, protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind:
		return protowire.Fixed32Type
	case protoreflect.DoubleKind, protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind:
		return protowire.Fixed64Type
	}
	return protowire.VarintType
}

func isNumber(t protowire.Type) bool {
	return t == protowire.VarintType || t == protowire.Fixed32Type || t == protowire.Fixed64Type
}
