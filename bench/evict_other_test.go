//go:build !linux

package bench

import "testing"

func evictFiles(b *testing.B, _ string) { b.Skip("evicting files from the page cache needs Linux") }
