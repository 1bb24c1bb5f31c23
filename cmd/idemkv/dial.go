package main

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"net/url"
	"strings"

	"github.com/idemkv/idemkv/internal/admin"
)

// This file reaches a running service through its admin URL.

const maxCertificateBytes = 4 << 20

func (l *location) dial(address string) (*admin.Client, error) {
	base, err := l.parseURL(address)
	if err != nil {
		return nil, err
	}
	token, err := readToken(l.TokenFile)
	if err != nil {
		return nil, err
	}
	config, err := l.tlsConfig()
	if err != nil {
		return nil, err
	}
	return admin.NewClient(base, token, config), nil
}

// parseURL does not quote the URL in its errors, in case it holds a secret.
func (l *location) parseURL(address string) (*url.URL, error) {
	base, err := url.Parse(address)
	switch {
	case err != nil || base.Host == "":
		return nil, usage("%s is not a valid URL", l.address.flag)
	case strings.ContainsAny(address, "?#") || passwordForm.MatchString(address) || base.User != nil:
		return nil, usage("an admin URL has no user, password or query; put the token in IDEMKV_TOKEN or --token-file")
	case base.Scheme == "http" && !l.PlainHTTP && !isLoopback(base.Hostname()):
		return nil, usage("http:// would send the token and keys to another machine unencrypted; use https://, or --plain-http")
	}
	return base, nil
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host) // a name gives the zero Addr
	return ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

func (l *location) tlsConfig() (*tls.Config, error) {
	config := new(tls.Config)
	if l.CAFile != "" {
		pem, err := readInput("--ca-file", l.CAFile, maxCertificateBytes)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, usage("%s holds no PEM certificate", l.CAFile)
		}
	}
	if l.ClientCert != "" {
		pem, err := readInput("--client-cert", l.ClientCert, maxCertificateBytes)
		if err != nil {
			return nil, err
		}
		cert, err := tls.X509KeyPair(pem, pem)
		if err != nil {
			return nil, usage("%s must hold a PEM certificate and its private key: %w", l.ClientCert, err)
		}
		config.Certificates = []tls.Certificate{cert}
	}
	return config, nil
}
