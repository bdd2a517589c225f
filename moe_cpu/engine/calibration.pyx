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
    # One token meets a Q4_K matrix, some rows at a time as in a layer.
    WIDTH = 2048
    ROWS = 2048
    PRODUCT_ROWS = 256
    PREPARED_WORDS = WIDTH  # more than any ISA needs

ROUNDS = 9
MOST_SECONDS = 0.02  # for an emulator, or a CPU without vectors


cdef double time_from_memory(const Kernels* kernels, Product product, char* weights):
    cdef size_t step = PRODUCT_ROWS * product.row_stride, size = ROWS * product.row_stride, at
    zero_uncached(weights, size)
    start = perf_counter()
    for at from 0 <= at < size by step:
        product.rows = <uint8_t*>weights + at
        product.ahead.rows = product.rows + step if at + step < size else NULL
        kernels.multiply(&product)
    return perf_counter() - start


def time_both_ways():
    """Pairs of seconds: with a stream for each lane, and with one stream."""
    cdef const Kernels* kernels = kernel_table(available_isas()[0])
    cdef Format format
    cdef Product streams, linear
    cdef uint32_t zeros[PREPARED_WORDS]
    cdef const uint32_t* x = zeros
    cdef float out[PRODUCT_ROWS]
    find_format(kernels, "Q4_K", &format)
    memset(zeros, 0, sizeof(zeros))
    memset(&streams, 0, sizeof(streams))
    streams.format, streams.row_stride = &format, row_size(&format.coding, WIDTH)
    streams.row_count, streams.width, streams.out = PRODUCT_ROWS, WIDTH, &out[0]
    streams.x, streams.tokens, streams.path = &x, 1, ONE_TOKEN
    linear = streams
    linear.linear = True

    memory = bytearray(ROWS * streams.row_stride + 64)
    cdef char* weights = memory
    weights += -<size_t>weights % 64
    pairs, deadline = [], perf_counter() + MOST_SECONDS
    while len(pairs) < ROUNDS and not (pairs and perf_counter() > deadline):
        first = time_from_memory(kernels, streams, weights)
        pairs.append((first, time_from_memory(kernels, linear, weights)))
    return pairs


@functools.cache
def one_stream_is_faster():
    """Whether it wins most rounds. Zen 5 prefers it; Ice Lake and Zen 3 need many streams."""
    pairs = time_both_ways()
    return 2 * sum([linear < streams for streams, linear in pairs]) > len(pairs)
