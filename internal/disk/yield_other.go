//go:build !linux

package disk

func yieldCore() {}
