package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"net/url"
	"os"
	"os/user"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/pgstore"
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

// An intent says whether a verb writes to the store.
type intent bool

const (
	toRead   intent = true
	toChange intent = false
)

var urlForm = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+]+)://`)

// use opens the store, calls work, and closes the store.
func (t *target) use(ctx context.Context, a *app, intent intent, work func(admin.Service) error) error {
	address, scheme := strings.TrimSpace(t.Store), ""
	if match := urlForm.FindStringSubmatch(address); match != nil {
		scheme = strings.ToLower(match[1])
	}
	address = scheme + address[len(scheme):] // pgx knows schemes in lower case only
	switch {
	case scheme == "postgres" || scheme == "postgresql" || scheme == "" && keywordForm.MatchString(address):
		if passwordForm.MatchString(address) && t.Store != os.Getenv("IDEMKV_STORE") {
			return usage("other users can read a password in --store; put it in PGPASSWORD or ~/.pgpass, or set IDEMKV_STORE")
		}
		return t.usePostgres(ctx, address, work)
	case t.Schema != "" && t.Schema != os.Getenv("IDEMKV_SCHEMA"): // ignoring it would query the wrong store
		return usage("--schema needs a postgres:// store")
	case scheme == "http" || scheme == "https":
		return t.useURL(address, work)
	}
	if err := checkPath("a store's directory", t.Store); err != nil {
		return fmt.Errorf("%w\nOther stores begin with https://, http:// or postgres://", err)
	}
	engine, err := a.openDirectory(t.Store, intent)
	if err != nil {
		return err
	}
	return errors.Join(useLocal(engine, work), engine.Close())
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

const maxCertificateBytes = 4 << 20

func (t *target) useURL(address string, work func(admin.Service) error) error {
	base, err := t.parseURL(address)
	if err != nil {
		return err
	}
	token, err := readToken(t.TokenFile)
	if err != nil {
		return err
	}
	config, err := t.tlsConfig()
	if err != nil {
		return err
	}
	client := admin.NewClient(base, token, config)
	return errors.Join(work(client), client.Close())
}

// parseURL does not quote the URL in its errors, in case it holds a secret.
func (t *target) parseURL(address string) (*url.URL, error) {
	base, err := url.Parse(address)
	switch {
	case err != nil || base.Host == "":
		return nil, usage("--store is not a valid URL")
	case strings.ContainsAny(address, "?#") || passwordForm.MatchString(address) || base.User != nil:
		return nil, usage("an admin URL has no user, password or query; put the token in IDEMKV_TOKEN or --token-file")
	case base.Scheme == "http" && !t.PlainHTTP && !isLoopback(base.Hostname()):
		return nil, usage("http:// would send the token and keys to another machine unencrypted; use https://, or --plain-http")
	}
	return base, nil
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host) // a name gives the zero Addr
	return ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

func (t *target) tlsConfig() (*tls.Config, error) {
	config := new(tls.Config)
	if t.CAFile != "" {
		pem, err := readInput("--ca-file", t.CAFile, maxCertificateBytes)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, usage("%s holds no PEM certificate", t.CAFile)
		}
	}
	if t.ClientCert != "" {
		pem, err := readInput("--client-cert", t.ClientCert, maxCertificateBytes)
		if err != nil {
			return nil, err
		}
		cert, err := tls.X509KeyPair(pem, pem)
		if err != nil {
			return nil, usage("%s must hold a PEM certificate and its private key: %w", t.ClientCert, err)
		}
		config.Certificates = []tls.Certificate{cert}
	}
	return config, nil
}

func (t *target) usePostgres(ctx context.Context, address string, work func(admin.Service) error) error {
	config, err := parsePostgres(address)
	if err != nil {
		return err
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, 10*time.Second)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	defer pool.Close()
	store, err := pgstore.Open(ctx, pool, pgstore.Options{Tool: true, Schema: t.Schema, DurableWithoutFsync: t.DurableWithoutFsync, Observer: audit})
	if err != nil {
		return err
	}
	return errors.Join(useLocal(store, work), store.Close())
}

// parsePostgres keeps a password out of errors. pgx masks one only where it expects
// it, and an unescaped @ or / moves a part of it into the host or the database.
func parsePostgres(address string) (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(address)
	if passwordForm.MatchString(address) && (err != nil || strings.Contains(config.ConnConfig.Host+config.ConnConfig.Database, "@")) {
		return nil, usage("the PostgreSQL address is not valid; put its password in PGPASSWORD, which needs no escaping and lets errors show the rest")
	}
	if err != nil {
		return nil, usage("%w", err)
	}
	return config, nil
}
