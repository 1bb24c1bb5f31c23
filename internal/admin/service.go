// Package admin holds the operator's verbs and their JSON. [Local] carries them
// out on a store. Package idemadmin serves a Local over HTTP, and [Client] calls
// that, so the command sees one [Service] wherever the store is.
package admin

import (
	"context"
	"io"

	"github.com/idemkv/idemkv/idem"
)

// The verbs, which are also the last segments of their URLs.
const (
	VerbGet        = "get"
	VerbFind       = "find"
	VerbUnresolved = "unresolved"
	VerbResolve    = "resolve"
	VerbErase      = "erase"
	VerbStats      = "stats"
	VerbBackup     = "backup"
	VerbCompact    = "compact"
)

// The media types of the handler's answers.
const (
	JSONType    = "application/json"
	ProblemType = "application/problem+json"
	BackupType  = "application/vnd.idemkv.backup"
)

// Each answer has VersionHeader, which tells it from a proxy's or another server's.
const (
	VersionHeader = "Idemkv-Admin"
	Version       = "1"
)

// A Service answers an operator. Only Backup lets a result or a checkpoint out.
type Service interface {
	Get(ctx context.Context, id Identity) (Record, error)
	Find(ctx context.Context, q Query, each func(Record) error) (Summary, error)
	Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error)
	Resolve(ctx context.Context, r Resolution) (Resolved, error)
	Erase(ctx context.Context, e Erasure) (Record, error)
	Stats(ctx context.Context) (idem.Stats, error)
	// Backup has written a whole backup if and only if it returns nil.
	Backup(ctx context.Context, w io.Writer) error
	Compact(ctx context.Context) error
}

// A Search is a call to Find or Unresolved that only lacks its receiver of records.
type Search func(each func(Record) error) (Summary, error)
