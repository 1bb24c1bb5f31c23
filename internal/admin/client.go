package admin

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"

	"github.com/idemkv/idemkv/idem"
)

// A Client is the Service of a store behind an idemadmin handler.
type Client struct {
	base  *url.URL
	token string
	http  *http.Client
}

// NewClient returns a client for the handler mounted at base. The bearer token and
// the TLS settings are optional.
func NewClient(base *url.URL, token string, tlsConfig *tls.Config) *Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.TLSClientConfig = tlsConfig
	// A redirect would carry keys to wherever it points, and usually means a login page.
	noRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Client{base, token, &http.Client{Transport: transport, CheckRedirect: noRedirect}}
}

// Close releases the client's connections.
func (c *Client) Close() error {
	c.http.CloseIdleConnections()
	return nil
}

// Get implements Service.
func (c *Client) Get(ctx context.Context, id Identity) (Record, error) {
	return call[Record](ctx, c, VerbGet, id)
}

// Find implements Service.
func (c *Client) Find(ctx context.Context, q Query, each func(Record) error) (Summary, error) {
	return search(ctx, c, VerbFind, q, each)
}

// Unresolved implements Service.
func (c *Client) Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error) {
	return search(ctx, c, VerbUnresolved, q, each)
}

// Resolve implements Service.
func (c *Client) Resolve(ctx context.Context, r Resolution) (Resolved, error) {
	return call[Resolved](ctx, c, VerbResolve, r)
}

// ResolveMany implements Service.
func (c *Client) ResolveMany(ctx context.Context, b Batch) (BatchAnswer, error) {
	answer, err := call[BatchAnswer](ctx, c, VerbResolveMany, b)
	if err == nil && len(answer.Results) != len(b.Resolutions) {
		return BatchAnswer{}, unreadable(errors.New("it does not have one result for each resolution"))
	}
	return answer, err
}

// Erase implements Service.
func (c *Client) Erase(ctx context.Context, e Erasure) (Record, error) {
	return call[Record](ctx, c, VerbErase, e)
}

// Stats implements Service.
func (c *Client) Stats(ctx context.Context) (Stats, error) {
	return call[Stats](ctx, c, VerbStats, struct{}{})
}

// Compact implements Service.
func (c *Client) Compact(ctx context.Context) error {
	_, err := call[struct{}](ctx, c, VerbCompact, struct{}{})
	return err
}

// Backup implements Service. A proxy or a middleware can turn a broken stream
// into one that ends normally, so only the backup's own checksum is believed.
func (c *Client) Backup(ctx context.Context, w io.Writer) error {
	return post(ctx, c, VerbBackup, struct{}{}, BackupType, func(body io.Reader) error { return copyBackup(w, body) })
}

func call[Answer, Request any](ctx context.Context, c *Client, verb string, req Request) (answer Answer, err error) {
	err = post(ctx, c, verb, req, JSONType, func(body io.Reader) error {
		return unreadable(json.UnmarshalRead(body, &answer, jsonOptions))
	})
	return answer, err
}

func search[Request any](ctx context.Context, c *Client, verb string, req Request, each func(Record) error) (summary Summary, err error) {
	err = post(ctx, c, verb, req, JSONType, func(body io.Reader) error { return readListing(body, each, &summary) })
	return summary, err
}

func post[Request any](ctx context.Context, c *Client, verb string, req Request, wantType string, read func(io.Reader) error) error {
	var body bytes.Buffer
	if err := Encode(&body, req); err != nil {
		return invalid("the request has text that is not UTF-8")
	}
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, c.base.JoinPath(verb).String(), &body)
	if err != nil {
		return err
	}
	r.Header.Set("Content-Type", JSONType)
	if c.token != "" {
		r.Header.Set("Authorization", "Bearer "+c.token)
	}
	resp, err := c.http.Do(r)
	if err != nil {
		return fmt.Errorf("%w: %w", idem.ErrUnavailable, err)
	}
	defer resp.Body.Close()

	// Believe only the admin handler: another server's 404 is not "no such record".
	gotType, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	ours := resp.Header.Get(VersionHeader) == Version
	switch {
	case ours && resp.StatusCode == http.StatusOK && gotType == wantType:
		return read(resp.Body)
	case ours && gotType == ProblemType:
		problem := new(Problem)
		if err := json.UnmarshalRead(resp.Body, problem); err != nil {
			return unreadable(err)
		}
		return problem
	}
	kind := idem.ErrUnavailable
	if resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden {
		kind = ErrDenied
	}
	return fmt.Errorf("%w: %s answers with status %d, and not as an idemkv admin handler", kind, r.URL, resp.StatusCode)
}

// copyBackup copies a backup, and checks that it ends with the SHA-256 of all
// that came before.
func copyBackup(w io.Writer, backup io.Reader) error {
	in, sum := bufio.NewReaderSize(backup, 1<<20), sha256.New()
	for {
		data, readErr := in.Peek(in.Size())
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return unreadable(readErr)
		}
		n := max(len(data)-sha256.Size, 0) // the rest may turn out to be the checksum
		sum.Write(data[:n])
		if readErr != nil {
			if !bytes.Equal(data[n:], sum.Sum(nil)) {
				return unreadable(errors.New("the backup does not end with its checksum"))
			}
			n = len(data)
		}
		if _, err := w.Write(data[:n]); err != nil || readErr != nil {
			return err
		}
		_, _ = in.Discard(n) // they are in the buffer
	}
}
