// Package paypb is the generated code of pay.proto, for tests, examples and benchmarks.
package paypb

//go:generate go run ./gen
