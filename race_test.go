//go:build race

package idemkv

// raceDetector multiplies the memory that a process takes.
const raceDetector = true
