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
	Store      string `group:"Store" short:"s" required:"" env:"IDEMKV_STORE" help:"An admin URL, a stopped store's directory, or a postgres:// URL."`
	TokenFile  string `group:"Store" placeholder:"FILE" env:"IDEMKV_TOKEN_FILE" help:"The bearer token for an admin URL."`
	CAFile     string `group:"Store" name:"ca-file" placeholder:"FILE" env:"IDEMKV_CA_FILE" help:"PEM certificates to trust for an admin URL, in place of the system's."`
	ClientCert string `group:"Store" placeholder:"FILE" env:"IDEMKV_CLIENT_CERT" help:"A PEM certificate and its private key, for mutual TLS."`
	PlainHTTP  bool   `group:"Store" env:"IDEMKV_PLAIN_HTTP" help:"Allow an http:// URL on another machine, as inside a service mesh."`
	Schema     string `group:"Store" placeholder:"NAME" env:"IDEMKV_SCHEMA" help:"The store's PostgreSQL schema, if it is not the default."`

	DurableWithoutFsync bool `group:"Store" env:"IDEMKV_DURABLE_WITHOUT_FSYNC" help:"Vouch for a PostgreSQL service that is durable by design with fsync = off."`
}

type intent bool

const (
	toRead   intent = true
	toChange intent = false
)

var urlForm = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+]+)://`)

// A connection is an open store of any kind.
type connection struct {
	admin.Service
	close func() error
}

// use opens the store, calls work, and closes the store.
func (t *target) use(ctx context.Context, a *app, intent intent, work func(admin.Service) error) error {
	c, err := t.connect(ctx, a, intent)
	if err != nil {
		return err
	}
	return errors.Join(work(c.Service), c.close())
}

func (t *target) connect(ctx context.Context, a *app, intent intent) (connection, error) {
	address, scheme := strings.TrimSpace(t.Store), ""
	if match := urlForm.FindStringSubmatch(address); match != nil {
		scheme = strings.ToLower(match[1])
	}
	address = scheme + address[len(scheme):] // pgx knows schemes in lower case only
	switch {
	case scheme == "postgres" || scheme == "postgresql" || scheme == "" && keywordForm.MatchString(address):
		if passwordForm.MatchString(address) && t.Store != os.Getenv("IDEMKV_STORE") {
			return connection{}, usage("other users can read a password in --store; put it in PGPASSWORD or ~/.pgpass, or set IDEMKV_STORE")
		}
		return t.connectPostgres(ctx, address)
	case t.Schema != "" && t.Schema != os.Getenv("IDEMKV_SCHEMA"): // the answer would be another store's
		return connection{}, usage("--schema needs a postgres:// store")
	case scheme == "http" || scheme == "https":
		return t.connectURL(address)
	}
	if err := checkPath("a store's directory", t.Store); err != nil {
		return connection{}, fmt.Errorf("%w\nOther stores begin with https://, http:// or postgres://", err)
	}
	engine, err := a.openDirectory(t.Store, intent)
	if err != nil {
		return connection{}, err
	}
	return connectLocal(engine, engine.Close)
}

func (a *app) openDirectory(dir string, intent intent) (*idemkv.Engine, error) {
	key, err := a.encryptionKey()
	if err == nil && intent == toChange {
		err = checkOwner(dir)
	}
	if err != nil {
		return nil, err
	}
	defer a.progress("opening", unknownTotal).Close()
	engine, err := idemkv.Open(dir, idemkv.Options{Tool: true, ReadOnly: intent == toRead, EncryptionKey: key, Observer: audit})
	if errors.Is(err, idemkv.ErrInUse) {
		err = fmt.Errorf("%w\nStop the service first, or use its admin URL", err)
	}
	return engine, err
}

func connectLocal(store idemkv.Operable, closeStore func() error) (connection, error) {
	local := admin.Local{Store: store, Actor: fmt.Sprintf("uid %d", os.Getuid())}
	if account, err := user.Current(); err == nil { // a container's user may have no name
		local.Actor = account.Username
	}
	err := local.Rules.Resolve()
	return connection{local, closeStore}, err
}

// audit stands in for the service's observer, which does not see what is done behind its back.
func audit(event idemkv.Event) {
	if event.Reason != "" {
		slog.New(slog.NewTextHandler(os.Stderr, nil)).Info("audit", "event", event)
	}
}
