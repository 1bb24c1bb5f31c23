//go:build race

package idemkv

const raceDetector = true
