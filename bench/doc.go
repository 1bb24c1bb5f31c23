// Package bench holds the benchmarks; docs/performance.md has their figures.
//
//	go test ./bench -bench . -short             # a hundredth of each, in seconds
//	go test ./bench -bench Headline -benchmem   # the full size
//
// An iteration is a whole workload, and every figure is per request. Stores are
// created under TMPDIR, which should be on the disk that you want to measure.
package bench
