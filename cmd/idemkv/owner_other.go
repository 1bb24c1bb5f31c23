//go:build !unix

package main

// checkOwner has nothing to check where new files inherit their directory's permissions.
func checkOwner(string) error { return nil }
