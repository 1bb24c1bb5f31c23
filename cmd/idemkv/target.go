package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/user"
	"regexp"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// A target is the flags that say where a store is.
type target struct {
	Store  string `group:"Store" short:"s" required:"" env:"IDEMKV_STORE" help:"An admin URL, a stopped store's directory, or a postgres:// or mongodb:// URL."`
	Schema string `group:"Store" placeholder:"NAME" env:"IDEMKV_SCHEMA" help:"The store's PostgreSQL schema or MongoDB collection, if it is not the default."`
	access
}

// An access is the flags that say how to reach a store.
type access struct {
	TokenFile  string `group:"Store" placeholder:"FILE" env:"IDEMKV_TOKEN_FILE" help:"The bearer token for an admin URL."`
	CAFile     string `group:"Store" name:"ca-file" placeholder:"FILE" env:"IDEMKV_CA_FILE" help:"PEM certificates to trust for an admin URL, in place of the system's."`
	ClientCert string `group:"Store" placeholder:"FILE" env:"IDEMKV_CLIENT_CERT" help:"A PEM certificate and its private key, for mutual TLS."`
	PlainHTTP  bool   `group:"Store" env:"IDEMKV_PLAIN_HTTP" help:"Allow an http:// URL on another machine, as inside a service mesh."`

	DurableWithoutFsync bool `group:"Store" env:"IDEMKV_DURABLE_WITHOUT_FSYNC" help:"Vouch for a PostgreSQL service that is durable by design with fsync = off."`
}

// A setting is a value with the flag and the environment variable that it can come from.
type setting struct{ value, flag, variable string }

func (s setting) isOnCommandLine() bool { return s.value != os.Getenv(s.variable) }

// A location says where one store is, and how to open it.
type location struct {
	address, schema setting
	access
	intent intent
	create bool
	key    func() ([]byte, error) // of a directory
}

// An intent says whether a verb writes to the store.
type intent bool

const (
	toRead   intent = true
	toChange intent = false
)

type storeKind int

const (
	inDirectory storeKind = iota
	behindURL
	inPostgres
	inMongo
)

var urlForm = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+]+)://`)

// classify returns what kind of store l is, and its address as a driver takes it.
func (l *location) classify() (kind storeKind, address string, err error) {
	address, scheme := strings.TrimSpace(l.address.value), ""
	if match := urlForm.FindStringSubmatch(address); match != nil {
		scheme = strings.ToLower(match[1])
	}
	address = scheme + address[len(scheme):] // the drivers know schemes in lower case only
	switch {
	case scheme == "postgres" || scheme == "postgresql" || scheme == "" && keywordForm.MatchString(address):
		if passwordForm.MatchString(address) && l.address.isOnCommandLine() {
			err = usage("other users can read a password in %s; put it in PGPASSWORD or ~/.pgpass, or set %s", l.address.flag, l.address.variable)
		}
		return inPostgres, address, err
	case scheme == "mongodb" || scheme == "mongodb+srv":
		if passwordForm.MatchString(address) && l.address.isOnCommandLine() {
			err = usage("other users can read a password in %s; set %s", l.address.flag, l.address.variable)
		}
		return inMongo, address, err
	case l.schema.value != "" && l.schema.isOnCommandLine(): // ignoring it would query the wrong store
		return kind, "", usage("%s needs a postgres:// or mongodb:// store", l.schema.flag)
	case scheme == "http" || scheme == "https":
		return behindURL, address, nil
	}
	if err := checkPath("a store's directory", l.address.value); err != nil {
		return kind, "", fmt.Errorf("%w\nOther stores begin with https://, http://, postgres:// or mongodb://", err)
	}
	return inDirectory, l.address.value, nil
}

// A store is one that the command has opened itself, and not a running service's.
type store interface {
	idemkv.Operable
	idemkv.Portable
	Close() error
}

// open is for any kind but behindURL.
func (l *location) open(ctx context.Context, a *app, kind storeKind, address string) (store, error) {
	switch kind {
	case inPostgres:
		return l.openPostgres(ctx, address)
	case inMongo:
		return l.openMongo(ctx, address)
	}
	key, err := l.key()
	if err != nil {
		return nil, err
	}
	return a.openEngine(address, l.intent, l.create, key)
}

// use opens the store, calls work, and closes the store.
func (t *target) use(ctx context.Context, a *app, intent intent, work func(admin.Service) error) error {
	l := location{
		address: setting{t.Store, "--store", "IDEMKV_STORE"}, schema: setting{t.Schema, "--schema", "IDEMKV_SCHEMA"},
		access: t.access, intent: intent, key: a.encryptionKey,
	}
	kind, address, err := l.classify()
	if err != nil {
		return err
	}
	if kind == behindURL {
		client, err := l.dial(address)
		if err != nil {
			return err
		}
		return errors.Join(work(client), client.Close())
	}
	opened, err := l.open(ctx, a, kind, address)
	if err != nil {
		return err
	}
	return errors.Join(useLocal(opened, work), opened.Close())
}

func (a *app) openDirectory(dir string, intent intent) (*idemkv.Engine, error) {
	key, err := a.encryptionKey()
	if err != nil {
		return nil, err
	}
	return a.openEngine(dir, intent, false, key)
}

func (a *app) openEngine(dir string, intent intent, create bool, key []byte) (*idemkv.Engine, error) {
	if intent == toChange {
		if err := checkOwner(dir); err != nil {
			return nil, err
		}
	}
	defer a.progress("opening", unknownTotal).Close()
	engine, err := idemkv.Open(dir, idemkv.Options{Tool: true, ReadOnly: intent == toRead, EncryptionKey: key, Observer: audit})
	if create && errors.Is(err, idemkv.ErrNotStore) {
		engine, err = idemkv.Open(dir, idemkv.Options{EncryptionKey: key})
	}
	if errors.Is(err, idemkv.ErrInUse) {
		err = fmt.Errorf("%w\nStop the service first, or use its admin URL", err)
	}
	return engine, err
}

func useLocal(store idemkv.Operable, work func(admin.Service) error) error {
	local := admin.Local{Store: store, Actor: fmt.Sprintf("uid %d", os.Getuid())}
	if account, err := user.Current(); err == nil { // a container's user may have no name
		local.Actor = account.Username
	}
	if err := local.Rules.Resolve(); err != nil {
		return err
	}
	return work(local)
}

// audit prints a change made directly to a store, which the service's observer does not see.
func audit(event idemkv.Event) {
	if event.Reason != "" {
		slog.New(slog.NewTextHandler(os.Stderr, nil)).Info("audit", "event", event)
	}
}
