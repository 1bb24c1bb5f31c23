package admin

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Printable returns s as it is if a reader can see exactly what it holds, and
// otherwise as a quoted Go string.
func Printable[S ~string](text S) string {
	s := string(text)
	hidden := func(r rune) bool { return r == '"' || r == utf8.RuneError || !strconv.IsPrint(r) }
	if strings.ContainsFunc(s, hidden) || s != strings.TrimSpace(s) || s == "-" {
		return strconv.Quote(s)
	}
	return s
}
