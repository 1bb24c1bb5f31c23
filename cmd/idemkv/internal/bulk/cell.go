package bulk

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/unicode/norm"

	"github.com/idemkv/idemkv/internal/admin"
)

// This file knows what spreadsheets do to a cell.

// formulaSigns start a formula. Some locales take the wide forms too.
const formulaSigns = "=+-@＝＋－＠"

// defuse replaces each sign that could start a formula with what disarm returns. That is not only
// the first character: opened with another separator, the text is cut into cells at other places.
func defuse(text string, disarm func(sign rune) string) string {
	var out strings.Builder
	inWord := false
	for _, r := range text {
		isSign := strings.ContainsRune(formulaSigns, r)
		if isSign && !inWord {
			out.WriteString(disarm(r))
		} else {
			out.WriteRune(r)
		}
		inWord = isSign || unicode.IsLetter(r) || unicode.IsDigit(r)
	}
	return out.String()
}

// textCell returns printable text as a cell that cannot run as a formula.
func textCell(text string) string {
	return defuse(text, func(sign rune) string { return "'" + string(sign) })
}

const months = `(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)`

// convertible matches what a spreadsheet may take for a number, a date, a time or a truth value.
var convertible = regexp.MustCompile(`(?i)^(true|false|[\d\s.,:/%$€£()+-]*\d[\d\s.,:/%$€£()+-]*(e[+-]?\d+|[ap]m?)?|` +
	`\d{4}-\d\d-\d\dt[\d:.]+|[\d\s./-]*` + months + `[\s,./-]*\d{0,4}([\s,./-]+\d{1,4})?)$`)

// nameCell returns a name of any bytes as a cell. An apostrophe keeps 007 from becoming 7,
// which the operator would then look up at the provider.
func nameCell(name string) string {
	cell := textCell(admin.Printable(name))
	if convertible.MatchString(cell) {
		return "'" + cell
	}
	return cell
}

// bare removes the outer spaces and leading apostrophes, which spreadsheets add and drop.
func bare(cell string) string {
	return strings.TrimSpace(strings.TrimLeft(strings.TrimSpace(cell), "'"))
}

// fold reduces a heading or a keyword to its letters and digits, in lower case.
func fold(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, text)
}

// couldBecome reports whether a spreadsheet may have turned one bare cell into the other.
func couldBecome(exported, got string) bool {
	if asciiPart(exported) == asciiPart(got) && !hasForeignLetter(exported, got) {
		return true
	}
	if !convertible.MatchString(exported) {
		return false
	}
	if number, err := strconv.ParseFloat(exported, 64); err == nil {
		return isRounded(number, got)
	}
	// Dates and amounts come back in the spelling of some locale. The same spelling with other digits is another name.
	return convertible.MatchString(got) && digits.ReplaceAllString(got, "0") != digits.ReplaceAllString(exported, "0")
}

var digits = regexp.MustCompile(`\d+`)

// asciiPart returns what survives every encoding. Saving in a narrow one turns the rest into question marks.
func asciiPart(cell string) string {
	return strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII || r == '?' || r == '\'' {
			return -1
		}
		return r
	}, norm.NFC.String(cell))
}

// hasForeignLetter reports whether got has a character that no change of encoding can have made of exported.
func hasForeignLetter(exported, got string) bool {
	misread, _ := charmap.Windows1252.NewDecoder().String(exported) // it takes every byte
	if got == misread {
		return false
	}
	rest := norm.NFC.String(exported)
	for _, r := range norm.NFC.String(got) {
		if r > unicode.MaxASCII && r != unicode.ReplacementChar {
			var found bool
			if _, rest, found = strings.Cut(rest, string(r)); !found {
				return true
			}
		}
	}
	return false
}

// A spreadsheet keeps this many digits of a number, which leaves this relative error.
const (
	spreadsheetDigits    = 15
	spreadsheetPrecision = 1e-14
)

// isRounded reports whether text is number, to as many digits as it shows.
func isRounded(number float64, text string) bool {
	text = strings.ToUpper(strings.Replace(text, ",", ".", 1))
	got, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return false
	}
	mantissa, exponent, scientific := strings.Cut(text, "E")
	if len(strings.Trim(fold(mantissa), "0")) > spreadsheetDigits {
		return false
	}
	var tolerance float64
	if math.Abs(number) >= math.Pow10(spreadsheetDigits) {
		tolerance = math.Abs(number) * spreadsheetPrecision
	}
	if scientific {
		_, decimals, _ := strings.Cut(mantissa, ".")
		power, _ := strconv.Atoi(exponent)
		tolerance += math.Pow10(power-len(decimals)) / 2
	}
	return math.Abs(got-number) <= tolerance
}
