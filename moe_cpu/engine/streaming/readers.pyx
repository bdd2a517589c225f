"""Reads entries from the disk. readers.pxd has the interface."""
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t
from libc.stdio cimport snprintf

from moe_cpu.engine.streaming.arena cimport evict, evict_all, make_room
from moe_cpu.engine.streaming.cache cimport *
from moe_cpu.engine.streaming.system cimport *

import os

from moe_cpu.errors import ModelError

cdef enum:
    CUT_OFF = -1  # in the place of an errno

cdef pthread_mutex_t lock
cdef int64_t forks = 1
cdef int latest_error
cdef char[4096] latest_path


cdef void lock_caches() noexcept nogil:
    pthread_mutex_lock(&lock)


cdef void unlock_caches() noexcept nogil:
    pthread_mutex_unlock(&lock)


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1
    unlock_caches()


pthread_mutex_init(&lock, NULL)
pthread_atfork(lock_caches, unlock_caches, count_fork)


def latest_failure():
    """The ModelError of the latest read that failed."""
    lock_caches()
    cdef int error = latest_error
    cdef bytes path = latest_path
    unlock_caches()
    reason = "the file has been cut off" if error == CUT_OFF else os.strerror(error)
    return ModelError(
        os.fsdecode(path),
        f"an expert could not be read: {reason}",
        "Check the disk and the file, and load the model again",
    )


cdef int read_entry(const Entry* entry) noexcept nogil:
    """Returns an errno, or 0. The last sector may reach past the end of the file."""
    cdef const File* file = entry.stack.file
    cdef int64_t start = file_offset(entry) - padding_before(entry)
    cdef int64_t needed = padding_before(entry) + entry.stack.expert_bytes
    cdef int64_t count, done = 0, size = (needed + SECTOR - 1) // SECTOR * SECTOR
    while done < needed:
        count = pread(file.descriptor, entry.extent.data + done, size - done, start + done)
        if count == 0:
            return CUT_OFF
        if count < 0 and errno != EINTR:
            return errno
        done += max(0, count)
    if not file.is_direct:
        posix_fadvise(file.descriptor, start, size, POSIX_FADV_DONTNEED)
    return 0


cdef inline bint may_read_hint(const Cache* cache) noexcept nogil:
    return cache.next_hint < cache.hint_count and cache.hint_readers < cache.most_hint_readers


cdef void wake_reader(Cache* cache) noexcept nogil:
    """Each reader wakes the next, so that a window pays for one system call."""
    if cache.first_queued or may_read_hint(cache):
        pthread_cond_signal(&cache.has_work)


cdef Entry* take_hint(Cache* cache) noexcept nogil:
    """A hint gets its room only here, so one that is withdrawn in time has evicted nothing."""
    cdef Entry* entry
    while may_read_hint(cache):
        entry = cache.hints[cache.next_hint]
        cache.next_hint += 1
        if entry.state != ABSENT:
            continue
        if make_room(cache, entry, True):
            return entry
        cache.hint_count = 0
    return NULL


cdef void read_and_report(Cache* cache, Entry* entry) noexcept nogil:
    global latest_error
    wake_reader(cache)
    unlock_caches()
    cdef int error = read_entry(entry)
    lock_caches()
    if error:
        evict(cache, entry)
        cache.failures += 1
        latest_error = error
        snprintf(latest_path, sizeof(latest_path), "%s", entry.stack.file.path)
    else:
        entry.state = RESIDENT
        entry.stack.layer.unreported_bytes += entry.stack.expert_bytes
    pthread_cond_broadcast(&cache.has_changed)


cdef void* read_queued(void* context) noexcept nogil:
    cdef Cache* cache = <Cache*>context
    cdef Entry* entry
    lock_caches()
    while not cache.is_closing:
        entry = cache.first_queued
        if entry:
            cache.first_queued = entry.next_queued
            read_and_report(cache, entry)
            continue
        entry = take_hint(cache)
        if entry:
            cache.hint_readers += 1
            read_and_report(cache, entry)
            cache.hint_readers -= 1
        else:
            pthread_cond_wait(&cache.has_work, &lock)
    unlock_caches()
    return NULL


cdef void adopt(Cache* cache) noexcept nogil:
    """A forked child has none of its parent's threads and windows, and a blank arena."""
    if cache.forks == forks:
        return
    evict_all(cache)
    cache.forks, cache.first_queued = forks, NULL
    cache.reader_count = cache.hint_readers = cache.hint_count = 0
    pthread_cond_init(&cache.has_work, NULL)
    pthread_cond_init(&cache.has_changed, NULL)


cdef bint start_readers(Cache* cache) noexcept nogil:
    adopt(cache)
    while cache.reader_count < READERS:
        if pthread_create(&cache.readers[cache.reader_count], NULL, read_queued, cache):
            break
        cache.reader_count += 1
    return cache.reader_count > 0


cdef void stop_readers(Cache* cache) noexcept nogil:
    cdef int reader
    lock_caches()
    adopt(cache)
    cache.is_closing = True
    pthread_cond_broadcast(&cache.has_work)
    unlock_caches()
    for reader in range(cache.reader_count):
        pthread_join(cache.readers[reader], NULL)


cdef bint request(Cache* cache, Entry* entry) noexcept nogil:
    if entry.state != ABSENT:
        return True
    if not make_room(cache, entry, False):
        return False
    entry.next_queued = NULL
    (&cache.last_queued.next_queued if cache.first_queued else &cache.first_queued)[0] = entry
    cache.last_queued = entry
    return True


cdef void wait_for_change(Cache* cache) noexcept nogil:
    pthread_cond_wait(&cache.has_changed, &lock)
