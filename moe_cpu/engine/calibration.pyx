"""Chooses the way of prefetching by timing both, since CPUs differ in which is faster."""
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memset

from moe_cpu.kernels.interface cimport *
from moe_cpu.kernels.tables cimport find_format, kernel_table

import functools
from time import perf_counter

from moe_cpu.kernels import available_isas


cdef extern from "eviction.h" nogil:
    void zero_uncached(char* start, size_t size)

cdef enum:
    # One token meets a matrix, some rows at a time as in a layer.
    WIDTH = 2048
    ROWS = 1024
    PRODUCT_ROWS = 256
    PREPARED_WORDS = WIDTH  # more than any ISA needs

# Without VNNI, arithmetic bounds Q4_K, and only Q8_0 tells the two ways apart.
TYPES = ("Q4_K", "Q8_0")
ROUNDS = 9
MOST_SECONDS = 0.02  # for an emulator, or a CPU without vectors


cdef double time_from_memory(str type_name, bint linear, bytearray memory):
    cdef const Kernels* kernels = kernel_table(available_isas()[0])
    cdef Format format
    cdef Product product
    cdef uint32_t zeros[PREPARED_WORDS]
    cdef const uint32_t* x = zeros
    cdef float out[PRODUCT_ROWS]
    find_format(kernels, type_name, &format)
    memset(zeros, 0, sizeof(zeros))
    memset(&product, 0, sizeof(product))
    product.format, product.row_stride = &format, row_size(&format.coding, WIDTH)
    product.row_count, product.width, product.out = PRODUCT_ROWS, WIDTH, &out[0]
    product.x, product.tokens, product.path, product.linear = &x, 1, ONE_TOKEN, linear

    cdef size_t step = PRODUCT_ROWS * product.row_stride, size = ROWS * product.row_stride, at
    cdef char* weights = memory
    weights += -<size_t>weights % 64
    zero_uncached(weights, size)
    start = perf_counter()
    for at from 0 <= at < size by step:
        product.rows = <uint8_t*>weights + at
        product.ahead.rows = product.rows + step if at + step < size else NULL
        kernels.multiply(&product)
    return perf_counter() - start


def time_both_ways():
    """Pairs of seconds: with a stream for each lane, and with one stream."""
    memory = bytearray(ROWS * WIDTH * 9 // 8)  # Q8_0 has 8.5 bits, and the rest is for aligning
    pairs, deadline = [], perf_counter() + MOST_SECONDS
    while len(pairs) < ROUNDS and not (pairs and perf_counter() > deadline):
        streams = sum([time_from_memory(name, False, memory) for name in TYPES])
        pairs.append((streams, sum([time_from_memory(name, True, memory) for name in TYPES])))
    return pairs


@functools.cache
def one_stream_is_faster():
    """Whether it wins most rounds. Zen 5 prefers it; Ice Lake and Zen 3 need many streams."""
    pairs = time_both_ways()
    return 2 * sum([linear < streams for streams, linear in pairs]) > len(pairs)
