package rpc

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"uuid"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// ClientOptions configures a client's interceptors. The zero value is ready.
type ClientOptions struct {
	// Methods are the unary methods that get a key, such as "/pay.v1.Payments/Charge". The default is
	// all, except those marked NO_SIDE_EFFECTS and gRPC's health, reflection and channelz services.
	Methods []string
	// Files has the descriptors of dynamic services. Generated code needs none.
	Files *protoregistry.Files
}

// A Call is one operation as its caller sees it, through all its tries. It is safe for concurrent use.
type Call struct {
	key      string
	replayed atomic.Bool

	mu      sync.Mutex
	method  string // these two are set by the first use
	request proto.Message
}

// Key returns the call's key.
func (c *Call) Key() string { return c.key }

// Replayed reports whether the latest answer came from the server's store.
func (c *Call) Replayed() bool { return c.replayed.Load() }

type callKey struct{}

// WithKey returns a context for one operation with that key, or with a random one if key is empty.
func WithKey(ctx context.Context, key string) (context.Context, *Call) {
	if key == "" {
		key = uuid.New().String()
	}
	call := &Call{key: key}
	return context.WithValue(ctx, callKey{}, call), call
}

func callFrom(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// bind gives the key to its first user, and reports whether this is that one. A context is
// easily passed on, and a second, equal charge under it would be taken for a retry.
func (c *Call) bind(method string, request proto.Message) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.method == "" {
		c.method, c.request = method, request
	}
	return c.method == method && c.request == request
}

// A Client gives keys to outgoing calls.
type Client struct {
	schema  schema
	methods methodSet
}

// NewClient checks opts, and returns the client that they describe.
func NewClient(opts ClientOptions) (*Client, error) {
	s := schema{opts.Files}
	methods, err := s.methodSet(opts.Methods)
	if err != nil {
		return nil, err
	}
	return &Client{s, methods}, nil
}

// An Outgoing is a call that the client's library is about to send.
type Outgoing struct {
	Method   string
	Schema   protoreflect.MethodDescriptor // nil if the library does not know it
	Metadata Lookup
	Request  any
}

// A Send is one passage of a unary call through the interceptor, with all the tries below that.
type Send struct {
	// Key is the value to send in place of any key in the metadata. If it is empty, change nothing.
	Key string

	method  string
	call    *Call
	attempt *idem.Attempt // of the guarded handler that makes the call
	watched atomic.Bool
	tries   atomic.Int32
}

type sendKey struct{}

// SendFrom returns the send that ctx belongs to, or nil.
func SendFrom(ctx context.Context) *Send {
	s, _ := ctx.Value(sendKey{}).(*Send)
	return s
}

var (
	errKeyTaken = errors.New("the context of WithKey has served another method or request message; " +
		"call WithKey for each operation, and again with the same key to retry with a new message")
	errKeyForwarded = errors.New("the metadata has the key of the call that is being served, which other callers " +
		"and other calls may share; choose a key for this call with WithKey")
	errKeyUnused = errors.New("the context has a key from WithKey, but the method is not in ClientOptions.Methods")
)

// notSent has a code that nobody takes for a final failure, since an earlier call with the key may have acted.
func notSent(cause error) *spb.Status {
	return newRefusal(ReasonMisconfigured, "idemgrpc: the call was not sent: "+cause.Error()).answer().Instead.Status
}

// Begin chooses the call's key, and counts the call as one that may act. Unless
// it returns a status, send the call with the new context, and then call End.
func (c *Client) Begin(ctx context.Context, out Outgoing) (context.Context, *Send, *spb.Status) {
	s, d := &Send{method: out.Method}, c.schema.describe(out.Method, out.Schema)
	reads := onlyReads(out.Method, d)
	var err error
	if c.methods.has(out.Method, d) {
		err = s.chooseKey(ctx, &out)
	} else if !reads && callFrom(ctx) != nil {
		err = errKeyUnused
	}
	if err != nil {
		return ctx, nil, notSent(err)
	}
	if !reads {
		s.attempt = idem.AttemptFrom(ctx)
		s.attempt.CountCall(1)
	}
	if s.call != nil { // an inner interceptor may make calls of its own, such as for a token
		ctx = context.WithValue(ctx, callKey{}, (*Call)(nil))
	}
	return context.WithValue(ctx, sendKey{}, s), s, nil
}

func (s *Send) chooseKey(ctx context.Context, out *Outgoing) (err error) {
	if s.call = callFrom(ctx); s.call != nil {
		if request, _ := out.Request.(proto.Message); !s.call.bind(out.Method, request) {
			return errKeyTaken
		}
		s.Key, err = spellKey(s.call.key)
		return err
	}
	values := out.Metadata.keyValues()
	outer := SendFrom(ctx)
	if len(values) == 0 || outer != nil && outer.method != s.method && slices.Contains(values, outer.Key) {
		s.Key = uuid.New().String()
		return nil
	}
	// The server judges the caller's own key, since its rules may not be ours.
	key, _ := frontend.ParseKey(values)
	if a := idem.AttemptFrom(ctx); a != nil && outer == nil && key != "" && key == a.Token().Key() {
		return errKeyForwarded
	}
	return nil
}

// Stream returns the refusal of a stream under WithKey, or nil.
func (c *Client) Stream(ctx context.Context, out Outgoing) *spb.Status {
	if onlyReads(out.Method, c.schema.describe(out.Method, out.Schema)) {
		return nil
	}
	if callFrom(ctx) != nil {
		return streamUnsupported().answer().Instead.Status
	}
	idem.AttemptFrom(ctx).CountCall(1)
	return nil
}

// WantsMetadata reports whether End will read the answer's metadata.
func (s *Send) WantsMetadata() bool { return s.call != nil || s.attempt != nil }

// WantsTries reports whether the tries need counting, with Watch and Try.
func (s *Send) WantsTries() bool { return s.attempt != nil }

// Watch says that the transport reports its tries. Without that, a count of zero proves nothing.
func (s *Send) Watch() { s.watched.Store(true) }

// Try counts one try that may have reached a server.
func (s *Send) Try() { s.tries.Add(1) }

// MayHaveArrived reports whether a server may have had a call that a guarded handler made.
func (s *Send) MayHaveArrived() bool {
	return s.attempt != nil && (!s.watched.Load() || s.tries.Load() > 0)
}

// End takes the call's answer. st is nil for a success, and md looks in its header and trailer.
func (s *Send) End(st *spb.Status, md Lookup) {
	if s.call != nil {
		s.call.replayed.Store(slices.Contains(md(MetadataReplayed), "true"))
	}
	if s.attempt == nil || st == nil || !s.watched.Load() {
		return
	}
	// A refusal speaks only for the last try. The answer to an earlier one may have been lost.
	if tries := s.tries.Load(); tries == 0 || tries == 1 && cleanlyRefused(st) && len(md(MetadataMayHaveActed)) == 0 {
		s.attempt.CountCall(-1)
	}
}
