// Package frameworktest holds one table of HTTP behaviour, which runs against idemhttp and
// its adapters for Gin, Echo and Fiber, and their benchmarks. The bridge tests cover the
// net/http middleware inside those frameworks: the mounts that work, and those that cannot.
//
// It is a module of its own, so that idemkv's users do not depend on the frameworks.
package frameworktest
