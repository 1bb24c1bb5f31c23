package main

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// This file has what the verbs tell an operator about quarantined records.

const voidWarning = "Voiding lets a retry run again, which can charge someone twice, so it needs --allow-rerun."

// adviceFor says what to do about a record if it is quarantined, and is otherwise empty.
func adviceFor(rec *admin.Record) string {
	if rec.State != idemkv.StateQuarantined {
		return ""
	}
	past := "Retries are refused until it is resolved."
	if !rec.ExpiresAt.IsZero() {
		past = "It was completed or failed before the damage, unless the service lets indeterminate records expire too.\n" +
			"Retries are refused until it expires or is resolved."
	}
	next := "Ask the provider or your ledger what happened, and store that with `idemkv resolve`."
	if isNameless(*rec) {
		next = "Its scope and key were lost, and these are made up. Under its real ones, get and resolve work as usual; under these it can only be voided."
	}
	return fmt.Sprintf("\n%s\n%s\n%s\n", past, next, voidWarning)
}

func isNameless(rec admin.Record) bool { return rec.Scope == idemkv.QuarantineScope }

// quarantineAdvice says what to do about a store's quarantined records, and about nameless ones if any were listed.
func quarantineAdvice(count int64, nameless bool) string {
	text := "Quarantined in the whole store: " + humanize.Comma(count) + ". Damage has made these records unreadable. Their retries are refused, and all other keys work.\n" +
		"For each, ask the provider or your ledger what happened, and store that with `idemkv resolve`. One that was completed or failed also expires by itself.\n"
	if nameless {
		text += "One in the scope " + idemkv.QuarantineScope + " has lost its name; get and resolve still find it under its real scope and key.\n"
	}
	return text + voidWarning
}

// quarantineCaveat says how a store's quarantined records limit what a search proves.
func quarantineCaveat(count int64) string {
	return "Quarantined in the whole store: " + humanize.Comma(count) + ". A search misses one whose names were lost to the damage, but `idemkv get SCOPE KEY` does not. " +
		"`idemkv find --state quarantined` lists them; for a directory, use `idemkv verify`."
}
