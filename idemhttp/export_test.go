package idemhttp

// FormerFingerprint lets tests store records as earlier releases did.
var FormerFingerprint = formerFingerprint
