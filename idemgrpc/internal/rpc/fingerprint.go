package rpc

// A fingerprint is the SHA-256 of a request's canonical form, which docs/grpc.md specifies.
// Fingerprints are stored, so that form must never change.
//
// The form is itself the wire format, in the order that encoders usually choose. That is
// why a build that does not know a field, and so has only the client's bytes for it,
// usually arrives at the same fingerprint as a build that does.
//
// Marshal is only the fast way to read a message's values. Whatever it is free
// to choose (order, packing, the length of a varint) is chosen again here.

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/wire"
)

const (
	fingerprintVersion = "idemgrpc fingerprint 1"

	// maxDepth is the limit of the decoders for C++ and Java.
	maxDepth = 100
	// maxAnyDepth is lower, since each Any holds two more copies of all that is inside it.
	maxAnyDepth = 8
	// maxPooledBytes keeps one huge request from pinning its buffers.
	maxPooledBytes = 1 << 20

	canonicalNaN32 = 0x7fc00000
	canonicalNaN64 = 0x7ff8000000000000
)

var (
	errTooDeep   = fmt.Errorf("it has more than %d levels of messages, or %d of google.protobuf.Any", maxDepth, maxAnyDepth)
	errMalformed = errors.New("it is not a valid message")
)

// A canonicalizer rewrites encoded messages in their canonical form.
type canonicalizer struct {
	plans           *planner
	encoded, out    []byte
	fields          []field // a stack, with the fields of each message that is under way
	depth, anyDepth int
}

// A field is one occurrence of a field. Its value is at [start:end] in its message,
// without the tag, the length or a group's end.
type field struct {
	number     protowire.Number
	wire       protowire.Type
	start, end uint32
}

var canonicalizers = sync.Pool{New: func() any { return new(canonicalizer) }}

// fingerprint covers m and the metadata with these names, which are sorted.
func (p *planner) fingerprint(m proto.Message, names []string, md Lookup) (idem.Fingerprint, error) {
	c := canonicalizers.Get().(*canonicalizer)
	defer func() {
		if c.plans = nil; cap(c.encoded) <= maxPooledBytes && cap(c.out) <= maxPooledBytes {
			canonicalizers.Put(c)
		}
	}()
	*c = canonicalizer{plans: p, encoded: c.encoded[:0], out: wire.AppendField(c.out[:0], fingerprintVersion), fields: c.fields[:0]}
	for _, name := range names {
		if values := md(name); len(values) > 0 { // so that adding a name spares the calls that lack it
			c.out = appendValues(wire.AppendField(c.out, name), values)
		}
	}
	c.out = append(c.out, 0) // an empty name ends the list

	var err error
	if c.encoded, err = (proto.MarshalOptions{AllowPartial: true}).MarshalAppend(c.encoded, m); err != nil || len(c.encoded) > math.MaxInt32 {
		return idem.Fingerprint{}, errMalformed
	}
	if err := c.message(c.encoded, p.plan(m.ProtoReflect().Descriptor())); err != nil {
		return idem.Fingerprint{}, err
	}
	return sha256.Sum256(c.out), nil
}

// message appends the canonical form of the message in b.
func (c *canonicalizer) message(b []byte, p *plan) error {
	if c.depth++; c.depth > maxDepth {
		return errTooDeep
	}
	if p.isFlatAndCanonical(b) {
		c.out = append(c.out, b...)
		c.depth--
		return nil
	}
	base := len(c.fields)
	if !c.split(b) {
		return errMalformed
	}
	// Nested messages push above these, so the slice stays true even if the stack moves.
	for fields, rest := c.fields[base:], c.fields[base:]; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].number == rest[0].number {
			n++
		}
		var err error
		if first := rest[0]; p.isAny && first.number == anyValue && first.wire == protowire.BytesType && n == 1 {
			err = c.anyValue(typeURL(b, fields), b[first.start:first.end])
		} else {
			err = c.occurrences(b, rest[:n], p.rule(first.number))
		}
		if err != nil {
			return err
		}
		rest = rest[n:]
	}
	c.fields = c.fields[:base]
	c.depth--
	return nil
}

// isFlatAndCanonical reports whether b has only short strings and integers, in their canonical
// form. Most of a large request is such messages, and copying them whole saves a third of the time.
func (p *plan) isFlatAndCanonical(b []byte) bool {
	at, last := 0, byte(0)
	for at+1 < len(b) {
		tag, first := b[at], b[at+1]
		if tag >= 0x80 || tag>>3 <= last || !p.flatTags[tag] {
			return false
		}
		at, last = at+2, tag>>3
		switch {
		case protowire.Type(tag&7) == protowire.BytesType && first < 0x80:
			at += int(first)
		case protowire.Type(tag&7) == protowire.BytesType:
			return false
		case first >= 0x80:
			_, n := protowire.ConsumeVarint(b[at-1:])
			if at += n - 1; n < 0 || b[at-1] == 0 {
				return false
			}
		}
	}
	return at == len(b)
}

// split pushes the fields of b, sorted by number, and reports whether b is well formed.
func (c *canonicalizer) split(b []byte) bool {
	base, sorted, last := len(c.fields), true, protowire.Number(0)
	for at := 0; at < len(b); {
		number, typ, n := protowire.ConsumeTag(b[at:])
		if n < 0 {
			return false
		}
		at += n
		var start, end int
		switch typ {
		case protowire.BytesType:
			var value []byte
			value, n = protowire.ConsumeBytes(b[at:])
			start, end = at+n-len(value), at+n
		case protowire.StartGroupType:
			var value []byte
			value, n = protowire.ConsumeGroup(number, b[at:])
			start, end = at, at+len(value)
		default:
			n = protowire.ConsumeFieldValue(number, typ, b[at:])
			start, end = at, at+n
		}
		if n < 0 {
			return false
		}
		c.fields = append(c.fields, field{number, typ, uint32(start), uint32(end)})
		at, sorted, last = at+n, sorted && number >= last, number
	}
	if !sorted {
		slices.SortStableFunc(c.fields[base:], func(x, y field) int { return cmp.Compare(x.number, y.number) })
	}
	return true
}

// The rules for a field that the schema lacks, or that has come with the wrong wire type.
var (
	noPlan      = new(plan)
	opaque      = new(rule)
	opaqueGroup = &rule{nested: func() *plan { return noPlan }}
)

// occurrences appends all that the message b has for one field number. r is nil if that is unknown.
func (c *canonicalizer) occurrences(b []byte, fields []field, r *rule) error {
	switch typ := fields[0].wire; {
	case r == nil:
		// Several numbers under one tag are a list that was sent unpacked.
		if len(fields) > 1 && isNumber(typ) && !slices.ContainsFunc(fields, func(f field) bool { return f.wire != typ }) {
			return c.packed(b, fields, &rule{wire: typ})
		}
	case r.ignored:
		return nil
	case r.isList:
		return c.packed(b, fields, r)
	case r.isMap:
		slices.SortStableFunc(fields, func(x, y field) int { return compareEntries(b, x, y) })
	}
	for _, f := range fields {
		if err := c.single(b, f, r); err != nil {
			return err
		}
	}
	return nil
}

func (c *canonicalizer) single(b []byte, f field, r *rule) (err error) {
	if r == nil || r.wire != f.wire {
		if r = opaque; f.wire == protowire.StartGroupType {
			r = opaqueGroup
		}
	}
	value := b[f.start:f.end]
	c.out = binary.AppendUvarint(c.out, protowire.EncodeTag(f.number, f.wire))
	switch {
	case f.wire == protowire.StartGroupType:
		err = c.message(value, r.nested())
		c.out = protowire.AppendTag(c.out, f.number, protowire.EndGroupType)
	case r.nested != nil:
		at := c.beginLength(len(value))
		err = c.message(value, r.nested())
		c.endLength(at, len(value))
	case f.wire == protowire.BytesType:
		c.out = wire.AppendField(c.out, value)
	default:
		c.number(value, f.wire, r.isFloat)
	}
	return err
}

// packed appends a list of numbers as one packed field, and then any occurrence of another wire type.
func (c *canonicalizer) packed(b []byte, fields []field, r *rule) error {
	belongs := func(f field) bool { return f.wire == r.wire || f.wire == protowire.BytesType }
	if slices.ContainsFunc(fields, belongs) {
		c.out = protowire.AppendTag(c.out, fields[0].number, protowire.BytesType)
		at := c.beginLength(0)
		for _, f := range fields {
			for values := b[f.start:f.end]; belongs(f) && len(values) > 0; {
				n := protowire.ConsumeFieldValue(f.number, r.wire, values)
				if n < 0 {
					return errMalformed
				}
				c.number(values[:n], r.wire, r.isFloat)
				values = values[n:]
			}
		}
		c.endLength(at, 0)
	}
	for _, f := range fields {
		if belongs(f) {
			continue
		}
		if err := c.single(b, f, nil); err != nil {
			return err
		}
	}
	return nil
}

// number appends a varint in its shortest form, and any NaN as the same one, since JSON has only one.
func (c *canonicalizer) number(value []byte, typ protowire.Type, isFloat bool) {
	switch {
	case typ == protowire.VarintType && value[len(value)-1] == 0: // only a padded varint, or 0, ends so
		v, _ := protowire.ConsumeVarint(value)
		c.out = protowire.AppendVarint(c.out, v)
	case isFloat && typ == protowire.Fixed32Type && math.IsNaN(float64(math.Float32frombits(binary.LittleEndian.Uint32(value)))):
		c.out = protowire.AppendFixed32(c.out, canonicalNaN32)
	case isFloat && typ == protowire.Fixed64Type && math.IsNaN(math.Float64frombits(binary.LittleEndian.Uint64(value))):
		c.out = protowire.AppendFixed64(c.out, canonicalNaN64)
	default:
		c.out = append(c.out, value...)
	}
}

// beginLength appends a guess at the length of what follows, and returns where that starts.
func (c *canonicalizer) beginLength(guess int) int {
	c.out = binary.AppendUvarint(c.out, uint64(guess))
	return len(c.out)
}

// endLength corrects the guess, if it was wrong.
func (c *canonicalizer) endLength(at, guess int) {
	if length := len(c.out) - at; length != guess {
		var buf [binary.MaxVarintLen64]byte
		c.out = slices.Replace(c.out, at-protowire.SizeVarint(uint64(guess)), at, binary.AppendUvarint(buf[:0], uint64(length))...)
	}
}

// compareEntries orders the entries of a map by key. Anything with the wrong wire type goes last.
func compareEntries(b []byte, x, y field) int {
	if xIsEntry, yIsEntry := x.wire == protowire.BytesType, y.wire == protowire.BytesType; !xIsEntry || !yIsEntry {
		return cmp.Compare(x.start, y.start) // Marshal has put unknown fields after the known ones
	}
	xNumber, xText := entryKey(b[x.start:x.end])
	yNumber, yText := entryKey(b[y.start:y.end])
	return cmp.Or(cmp.Compare(xNumber, yNumber), bytes.Compare(xText, yText))
}

// entryKey returns the key of a map's entry, which is its first field: a string, or the number on the wire.
func entryKey(entry []byte) (number uint64, text []byte) {
	_, typ, n := protowire.ConsumeTag(entry)
	switch value := entry[max(n, 0):]; typ {
	case protowire.BytesType:
		text, _ = protowire.ConsumeBytes(value)
	case protowire.Fixed32Type:
		narrow, _ := protowire.ConsumeFixed32(value)
		number = uint64(narrow)
	case protowire.Fixed64Type:
		number, _ = protowire.ConsumeFixed64(value)
	default:
		number, _ = protowire.ConsumeVarint(value)
	}
	return number, text
}

// The fields of google.protobuf.Any.
const (
	anyTypeURL protowire.Number = 1
	anyValue   protowire.Number = 2
)

func typeURL(b []byte, fields []field) string {
	if f := fields[0]; f.number == anyTypeURL && f.wire == protowire.BytesType {
		return string(b[f.start:f.end])
	}
	return ""
}

// anyValue appends the value of an Any, which holds a message just as the client encoded it.
func (c *canonicalizer) anyValue(url string, value []byte) error {
	if c.anyDepth++; c.anyDepth > maxAnyDepth {
		return errTooDeep
	}
	p, name := noPlan, protoreflect.FullName(url[strings.LastIndexByte(url, '/')+1:])
	if d := find[protoreflect.MessageDescriptor](c.plans.schema, name); d != nil {
		// Decoding merges repeated occurrences and drops defaults, as it has done for the request.
		m := typeOf(d).New().Interface()
		if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(value, m) == nil {
			if again, err := (proto.MarshalOptions{AllowPartial: true}).Marshal(m); err == nil {
				p, value = c.plans.plan(d), again
			}
		}
	}
	before, depth, base := len(c.out), c.depth, len(c.fields)
	c.out = protowire.AppendTag(c.out, anyValue, protowire.BytesType)
	at := c.beginLength(len(value))
	switch err := c.message(value, p); {
	case errors.Is(err, errMalformed): // that is for the handler to refuse
		c.out, c.depth, c.fields = append(c.out[:at], value...), depth, c.fields[:base]
	case err != nil:
		return err
	case len(c.out) == at: // an empty value is the same as none
		c.out = c.out[:before]
	default:
		c.endLength(at, len(value))
	}
	c.anyDepth--
	return nil
}
