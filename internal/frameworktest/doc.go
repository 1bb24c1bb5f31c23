// Package frameworktest tests idemhttp's middleware inside Gin, Echo and Fiber: the
// mounts that docs/http.md shows, and the usual ones that cannot work. It is a module
// of its own, so that idemkv's users do not depend on the frameworks.
package frameworktest
