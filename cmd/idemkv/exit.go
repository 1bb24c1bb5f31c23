package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

const (
	exitOK = iota
	exitFailure
	exitUsage
	exitNotFound
	exitRefused
	exitDamaged
	exitDenied
	exitUnavailable
	exitInterrupted = 130
)

const exitCodeHelp = `Exit codes:

    0    done
    1    any other failure
    2    bad input, not a store, or a verb that this store lacks
    3    no record matches; the message says what that proves
    4    the record has moved on, is still open, or cannot be voided yet
    5    the store or the backup is damaged
    6    not authorised, or the wrong encryption key
    7    the store is in use or unavailable; a change may have been stored all the same
    130  interrupted`

var (
	errUsage       = errors.New("idemkv")
	errInterrupted = errors.New("interrupted")
)

// exitCodes has a cause before the error that wraps it.
var exitCodes = []struct {
	code   int
	errors []error
}{
	{exitInterrupted, []error{errInterrupted}},
	{exitDamaged, []error{idemkv.ErrDamaged}},
	{exitNotFound, []error{idemkv.ErrNotFound}},
	{exitRefused, []error{idemkv.ErrStale, idemkv.ErrInFlight, idemkv.ErrIndeterminate}},
	{exitDenied, []error{admin.ErrDenied, idemkv.ErrEncryptionKey}},
	{exitUsage, []error{errUsage, idemkv.ErrInvalid, idemkv.ErrTooLarge, idemkv.ErrNotStore, errors.ErrUnsupported}},
	{exitUnavailable, []error{idemkv.ErrUnavailable, idemkv.ErrInUse, idemkv.ErrClosed}},
}

func usage(format string, args ...any) error {
	return fmt.Errorf("%w: %w", errUsage, fmt.Errorf(format, args...))
}

// report prints err, and returns its exit code.
func report(err error) int {
	if err == nil {
		return exitOK
	}
	note("idemkv: " + strings.ReplaceAll(err.Error(), "idemkv: ", ""))
	for _, kind := range exitCodes {
		for _, target := range kind.errors {
			if errors.Is(err, target) {
				return kind.code
			}
		}
	}
	return exitFailure
}
