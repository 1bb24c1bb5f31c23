package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/idemkv/idemkv/internal/admin"
)

// An app holds the flags that every verb takes.
type app struct {
	JSON              bool   `help:"Print JSON, in the form of the admin API."`
	Progress          bool   `negatable:"" default:"${terminal}" help:"Show progress on standard error, as on a terminal."`
	EncryptionKeyFile string `placeholder:"FILE" env:"IDEMKV_ENCRYPTION_KEY_FILE" help:"The key of an encrypted directory or backup: 32 bytes, raw or in hex or base64."`
}

// show writes an answer to standard output, as JSON or through text.
func show[Answer any](a *app, answer Answer, text func(io.Writer, Answer)) error {
	if a.JSON {
		return admin.Encode(os.Stdout, answer)
	}
	out := bufio.NewWriterSize(os.Stdout, 64<<10) // keeps its first error for Flush
	text(out, answer)
	return out.Flush()
}

// note writes to standard error. The text can come from a server, so it gets no
// control over the terminal.
func note(text string) {
	var safe strings.Builder
	for _, r := range text {
		if r == '\n' || strconv.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	fmt.Fprintln(os.Stderr, safe.String())
}

const unknownTotal = -1

// progress returns a bar, which the caller closes before it prints anything.
func (a *app) progress(doing string, total int64, options ...progressbar.Option) *progressbar.ProgressBar {
	return progressbar.NewOptions64(total, append(options,
		progressbar.OptionSetDescription(doing), progressbar.OptionSetVisibility(a.Progress),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish(),
	)...)
}

func (a *app) byteProgress(doing string, total int64) *progressbar.ProgressBar {
	return a.progress(doing, total, progressbar.OptionShowBytes(true), progressbar.OptionShowCount())
}
