"""The one loop of header parsing that is too long for Python: a vocabulary's strings."""
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy


def skip_strings(const uint8_t[::1] data, uint64_t offset, uint64_t count):
    """The offset after `count` length-prefixed strings, or -1 if they run past the data."""
    cdef uint64_t length, size = data.shape[0]
    for _ in range(count):
        if offset + 8 > size:
            return -1
        memcpy(&length, &data[offset], 8)
        if length > size - offset - 8:
            return -1
        offset += 8 + length
    return offset
