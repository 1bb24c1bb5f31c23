package pack

import "golang.org/x/sys/unix"

// allocate returns zeroed memory outside Go's heap, which the garbage collector would let
// grow to twice its size. A page takes no memory until it is written.
func allocate(size int) (memory []byte, free func(), err error) {
	memory, err = unix.Mmap(-1, 0, max(size, 1), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, nil, err
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // a hint: each lookup reads another page
	return memory, func() { _ = unix.Munmap(memory) }, nil
}
