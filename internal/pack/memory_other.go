//go:build !linux

package pack

func allocate(size int) (memory []byte, free func(), err error) {
	return make([]byte, size), func() {}, nil
}
