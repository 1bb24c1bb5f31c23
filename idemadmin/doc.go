// Package idemadmin lets support staff and the idemkv command reach the store of
// a running service: look records up, resolve and erase them, take a backup. No
// answer but a backup or an export contains a result, a checkpoint or a fingerprint.
// docs/operations.md tells how to set it up.
//
// # Requests
//
// Every call is POST PREFIX/VERB with a JSON body, so keys stay out of access logs:
//
//	curl -H @authorization-header.txt -d '{"reference": "order-981"}' https://payments.internal/admin/idemkv/find
//
// A star marks the members that are required:
//
//	verb        access  members                                         answer
//	get         Read    scope*, key*                                    a record
//	find        Read    scope, key, reference, requestId, state,        a listing
//	                    operation, since, until, limit
//	unresolved  Read    scope, operation, since, until, limit           a listing
//	stats       Read                                                    idem.Stats, and rankings
//	resolve     Change  scope*, key*, attempt*, outcome*, reason*,      {"state": "completed"}
//	                    result, noResult, step, allSteps, allowRerun
//	erase       Change  scope*, key*, reason*                           a record
//	compact     Change                                                  {}
//	backup      Backup                                                  the backup
//	mark        Backup  only for the idemkv command
//	export      Backup  likewise
//
// Unless its outcome is void, resolve needs "noResult": true, or a result with the
// members type, body, status, headers and asGiven. A header's value is a string or a
// list of strings. A record whose operation is an HTTP request needs a status, and
// others take none. A status that asks for a retry, such as 429, is refused.
// "asGiven": true overrides both rules. During the record's quiet period, void is
// refused as too-soon. docs/format.md has the type and body of a failure for DoValue.
//
// The verb resolve-many needs Change access. It takes "resolutions", a list of up to 1,000
// requests of resolve for different records, in up to 1 MiB plus one result. Each stands or
// falls alone, and with "dryRun": true none changes anything. The answer's "results" has, for
// each in order, a "status", and where they apply the record's "state", a "code" and a "detail".
// docs/operations.md explains the statuses. A resolution can add "listedAt", a time at which
// its record was still unresolved. A void of a missing record is "already so" only if the store
// sees back to that time, which by default is the attempt's.
//
// A record that was resolved has "resolution", with the "actor" and the "reason".
//
// A record of an operation with steps has "steps", each with a name and a state. With "step",
// a resolution is about that step alone, and its result is the step's value in JSON. To complete
// or fail a whole record that has steps, add "allSteps": true.
//
// A record whose state is "quarantined" was made unreadable by damage. Get returns what
// is left of it, and unresolved lists it after the indeterminate ones. If it has
// "expiresAt", it was completed or failed, or the store has an IndeterminateRetention.
// Voiding any quarantined record lets a retry run again, which can charge someone
// twice, so that needs "allowRerun": true. If the record's operation was lost, a
// result without a status needs "asGiven". If its name was lost, searches show it in the
// scope "idemkv.quarantine" with a made-up key, under which it can only be voided; get
// and resolve still find it under its real scope and key.
//
// Names match exactly. Until is not included, and must be later than since. A retry
// that was replayed or refused has no record, so its request ID finds nothing.
//
// A name or a result's body is a string if it is UTF-8, and otherwise
// {"base64": "/w=="}. Requests can use either form. A request is limited to 64 KiB,
// plus the result. A query string, an unknown member and an empty name are errors.
// Browsers' requests from other origins are refused.
//
// # Answers
//
// A listing is unsorted, and unlimited by default. In its summary, "more" says that
// the limit left records out, and "horizon" tells how far back the store sees and
// which periods any restores or repairs have lost. The horizon's "quarantined" counts
// the records that a search may have missed. A record that is in flight or indeterminate
// can also have "leaseUntil", and has "restored" if it was unsettled in a backup.
// "httpStatus" is the status of a stored response; a search reports it only if it
// names a key, a reference or a request ID.
//
// Stats has "topScopes", which is idem.TopScopes, and "indeterminateByScope", which ranks
// the records that are indeterminate now. docs/operations.md describes both.
//
// The summary of unresolved has four more members, unless they are zero: "inFlight"
// counts the scope's attempts in flight, "leasesUntil" is when their last lease ends,
// "otherScopes" counts the unresolved records outside the scope, and "filteredOut" those
// within it that the operation or the times left out.
//
//	{
//	  "records": [{
//	    "scope": "merchant-42", "key": "8e03978e", "state": "completed", "attempt": "1-hd3k9x2m0a",
//	    "operation": "POST /v1/charges", "reference": "order-981", "requestIds": ["7f3a9c"],
//	    "hasResult": true, "resultType": "idemhttp/1", "httpStatus": 201,
//	    "createdAt": "2026-03-01T12:00:00Z", "updatedAt": "2026-03-01T12:00:01Z",
//	    "expiresAt": "2026-03-02T12:00:01Z"
//	  }],
//	  "summary": {"count": 1, "more": false, "horizon": {"since": "2026-02-28T15:00:00Z"}}
//	}
//
// An error is application/problem+json, with the members status, code and detail:
//
//	400  invalid
//	403  denied
//	404  not-found, with the horizon; unknown-verb
//	405  method
//	409  stale, in-flight, indeterminate, quarantined, too-soon
//	413  too-large
//	500  internal
//	501  unsupported
//	503  unavailable, damaged, closed
//
// Each answer has the header "Idemkv-Admin: 1". A 404 without it comes from
// something else, and says nothing about a record.
//
// If a backup or a listing fails part-way, the handler breaks the connection and
// logs the cause. The command also checks a backup's checksum, in case a proxy
// hides that. The server's WriteTimeout does not apply, but a client that stops
// reading for a minute is dropped.
package idemadmin
