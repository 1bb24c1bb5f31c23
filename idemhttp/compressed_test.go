package idemhttp_test

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemhttp"
)

func compressed(t *testing.T, format, text string) string {
	var out bytes.Buffer
	var w io.WriteCloser
	switch format {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "zlib":
		w = zlib.NewWriter(&out)
	case "flate":
		w, _ = flate.NewWriter(&out, flate.BestSpeed)
	case "br":
		w = brotli.NewWriter(&out)
	case "zstd":
		w, _ = zstd.NewWriter(&out, zstd.WithEncoderConcurrency(1))
	}
	fmt.Fprint(w, text)
	require.NoError(t, w.Close())
	return out.String()
}

// retryEncoded has a handler answer with an encoded body, and returns what a retry gets.
func (g *rig) retryEncoded(coding, body string, accept ...string) answer {
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Encoding", coding)
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		w.Header().Set("Content-Digest", "of the encoded body")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, body)
	})
	key := fmt.Sprint(g.runs.Load())
	assert.True(g, body == g.post(key).body, "the first caller gets what the handler wrote")
	retry := g.do(call{key: key, header: http.Header{"Accept-Encoding": accept}})
	assert.True(g, retry.replayed)
	assert.Equal(g, http.StatusCreated, retry.status)
	return retry
}

func TestRetryGetsABodyThatItCanRead(t *testing.T) {
	text := strings.Repeat("loan 1 ", 20_000)
	overBoth(t, func(g *rig) {
		for format, coding := range map[string]string{"gzip": "X-Gzip", "zlib": "deflate", "flate": "deflate", "br": "br", "zstd": "zstd"} {
			body := compressed(t, format, text)
			retry := g.retryEncoded(coding, body, "identity")
			assert.True(g, retry.body == text, format)
			assert.Empty(g, retry.header.Get("Content-Encoding")+retry.header.Get("Content-Digest"), format)

			broken := body[:len(body)-2]
			retry = g.retryEncoded(coding, broken, "identity")
			assert.True(g, retry.body == broken, format)
			assert.Equal(g, coding, retry.header.Get("Content-Encoding"))
		}
	})
}

func TestAcceptedEncodingIsReplayedAsStored(t *testing.T) {
	g, body := newRig(t, 1), compressed(t, "gzip", "loan")
	for _, accept := range []string{"gzip", "br, GZIP ; q=0.5", "*", "*;q=0, gzip"} {
		assert.Equal(t, body, g.retryEncoded("gzip", body, accept).body, accept)
	}
	for _, accept := range [][]string{nil, {""}, {"br"}, {"gzip;q=0"}, {"*", "gzip; q=0.0"}, {"*;q=0"}} {
		assert.Equal(t, "loan", g.retryEncoded("gzip", body, accept...).body, accept)
	}
	assert.Equal(t, "secret", g.retryEncoded("aes128gcm", "secret").body)
}

func TestDecompressionIsBounded(t *testing.T) {
	g := newRig(t, 1)
	huge := strings.Repeat(compressed(t, "zstd", strings.Repeat("\x00", 1<<20)), 129)
	// This frame asks for a window of 256 MiB, and holds one byte.
	const greedy = "\x28\xb5\x2f\xfd\x00\x90\x09\x00\x00x"
	for _, body := range []string{huge, greedy} {
		assert.Equal(t, "zstd", g.retryEncoded("zstd", body).header.Get("Content-Encoding"))
	}
}
