package pack

import (
	"encoding/binary"
	"errors"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/crypt"
)

// A codec protects the blocks of one file. Each gets a checksum that also covers its file
// and offset. In an encrypted store it is then encrypted, since hashes tell which keys were used.
type codec struct {
	file      uint64
	keys      *crypt.Keyring
	encrypter *crypt.Encrypter
}

const checksumSize = 8

var errChecksum = errors.New("a block fails its checksum")

func (c *codec) overhead() int {
	if c.keys == nil {
		return checksumSize
	}
	return checksumSize + crypt.Overhead
}

func (c *codec) checksum(offset int64, data []byte) uint64 {
	return xxh3.HashSeed(data, c.file+uint64(offset))
}

// encode appends the block for data to dst. It may write to data's spare capacity.
func (c *codec) encode(dst []byte, offset int64, data []byte) []byte {
	data = binary.LittleEndian.AppendUint64(data, c.checksum(offset, data))
	if c.keys == nil {
		return append(dst, data...)
	}
	if c.encrypter == nil {
		c.encrypter = c.keys.NewEncrypter()
	}
	return c.encrypter.Encrypt(dst, uint64(offset), data)
}

// decode returns a block's data, which may share its memory.
func (c *codec) decode(offset int64, block []byte) (data []byte, err error) {
	if c.keys != nil {
		if block, err = c.keys.Decrypt(nil, uint64(offset), block); err != nil {
			return nil, err
		}
	}
	end := len(block) - checksumSize
	if end < 0 || c.checksum(offset, block[:end]) != binary.LittleEndian.Uint64(block[end:]) {
		return nil, errChecksum
	}
	return block[:end], nil
}
