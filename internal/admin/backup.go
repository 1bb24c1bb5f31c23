package admin

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
)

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
