package admin

import (
	"bytes"
	"mime"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// A resolution is final, so these checks refuse a result that retries would misread.

// checkType refuses a type that was pasted with something extra, or that belies its body.
func checkType(res idem.Result) error {
	bare, params, _ := mime.ParseMediaType(res.Type)
	isUTF16 := bytes.HasPrefix(res.Body, []byte("\xff\xfe")) || bytes.HasPrefix(res.Body, []byte("\xfe\xff"))
	switch {
	case hasInvisible(res.Type) || res.Type != strings.TrimSpace(res.Type) || strings.IndexAny(res.Type, `"'“‘`) == 0:
		return invalid("the result's type has quotes, outer spaces or invisible characters")
	case bare == idemhttp.ResultType:
		if _, err := idemhttp.ParseResult(res); err != nil {
			return invalid("%s is the form in which a whole response is stored; give the body's own type, and an HTTP status", bare)
		}
	case strings.HasPrefix(bare, "text/") && isUTF16 && params["charset"] == "":
		return invalid("the result is UTF-16, as PowerShell writes it; save it as UTF-8, or add charset=utf-16 to its type")
	}
	return nil
}

// asGivenHint ends each refusal that Result.AsGiven overrides.
const asGivenHint = "; if you are sure, add asGiven (the command's --as-given)"

// checkFinal refuses a response that the middleware would not store, because it
// tells a client to try again. Every retry would be told that, until the record expires.
func checkFinal(kind idem.UpdateKind, status int, header http.Header) error {
	const why = "is temporary to clients, but retries would get it for good; give a final one, or void the record if nothing happened"
	switch {
	case idemhttp.DefaultOutcome(status) != kind:
		return invalid("HTTP status %d "+why+asGivenHint, status)
	case (status == http.StatusBadRequest || status == http.StatusConflict) && header.Get("Retry-After") != "":
		return invalid("HTTP status %d with Retry-After "+why+asGivenHint, status)
	}
	return nil
}

// httpOperation matches the method and path by which idemhttp names an operation.
var httpOperation = regexp.MustCompile(`^[A-Z-]+ (/|\*?$)`)

// checkFit refuses a result that whoever guards the key would not replay as meant.
// A record does not say who that is. Its operation nearly always shows it, but a
// caller of Do can choose any name, so Result.AsGiven overrides this check.
func checkFit(resultType, operation string) error {
	isResponse, wantsResponse := resultType == idemhttp.ResultType, httpOperation.MatchString(operation)
	bare, _, _ := mime.ParseMediaType(resultType)
	switch {
	case wantsResponse && !isResponse:
		return invalid("the record's operation is an HTTP request, so the result needs the status that retries get (the command's --http-status)" + asGivenHint)
	case isResponse && !wantsResponse:
		return invalid("the record's operation is not an HTTP request, so its retries could not read a result with an HTTP status" + asGivenHint)
	case resultType != idem.JSONType && (bare == idem.JSONType || bare == "json" || bare == "text/json"):
		return invalid("DoValue reads JSON only if its type is exactly " + idem.JSONType + ", which is the default" + asGivenHint)
	}
	return nil
}

func hasInvisible(s string) bool {
	return strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) })
}
