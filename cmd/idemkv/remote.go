package main

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"net/url"
	"strings"

	"github.com/idemkv/idemkv/internal/admin"
)

const maxCertificateBytes = 4 << 20

func (t *target) connectURL(address string) (connection, error) {
	base, err := t.parseURL(address)
	if err != nil {
		return connection{}, err
	}
	var token string
	s, err := readSecret("--token-file", t.TokenFile, "IDEMKV_TOKEN")
	if s != nil && err == nil {
		token, err = s.token()
	}
	if err != nil {
		return connection{}, err
	}
	config, err := t.tlsConfig()
	if err != nil {
		return connection{}, err
	}
	client := admin.NewClient(base, token, config)
	return connection{client, client.Close}, nil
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
