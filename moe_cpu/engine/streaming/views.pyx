"""The mappings whose experts are known. views.pxd has the interface."""
from moe_cpu.engine.streaming.system cimport *

cdef enum:
    ADVICE_BYTES = 128 << 10  # Linux may ignore more than this in one request
    PAGES_AT_A_TIME = 1024

cdef View* views = NULL


cdef void add_view(View* view) noexcept nogil:
    global views
    view.next, views = views, view


cdef void remove_view(View* view) noexcept nogil:
    cdef View** link = &views
    while link[0] and link[0] != view:
        link = &link[0].next
    if link[0]:
        link[0] = view.next


cdef inline bint holds(const Place* place, const uint8_t* address) noexcept nogil:
    return <size_t>(address - place.stack_address) < <size_t>(
        place.stack.experts * place.stack.expert_bytes
    )


cdef void locate(const uint8_t* address, Place* place) noexcept nogil:
    if place.stack and holds(place, address):
        return
    cdef const View* view = views
    while view and <size_t>(address - view.start) >= view.size:
        view = view.next
    place.stack = NULL
    if view == NULL or view.file.stack_count == 0:
        return
    cdef int64_t offset = address - view.start + view.offset
    cdef Stack* stack = view.file.stacks
    cdef int half, count = view.file.stack_count
    while count > 1:
        half = count // 2
        if stack[half].offset <= offset:
            stack += half
        count -= half
    place[0] = Place(view.cache, stack, view.start + (stack.offset - view.offset))
    if not holds(place, address):
        place.stack = NULL


cdef void start_paging_in(const uint8_t* start, size_t size) noexcept nogil:
    cdef size_t page = <size_t>start // getpagesize() * getpagesize(), end = <size_t>start + size
    while page < end:
        madvise(<void*>page, min(end - page, <size_t>ADVICE_BYTES), MADV_WILLNEED)
        page += ADVICE_BYTES


cdef size_t bytes_not_paged_in(const uint8_t* start, size_t size) noexcept nogil:
    cdef uint8_t[PAGES_AT_A_TIME] is_in
    cdef size_t index, count, missing = 0, page_size = getpagesize()
    cdef size_t page = <size_t>start // page_size
    cdef size_t end = (<size_t>start + size + page_size - 1) // page_size
    while page < end:
        count = min(end - page, <size_t>PAGES_AT_A_TIME)
        if mincore(<void*>(page * page_size), count * page_size, is_in) == 0:
            for index in range(count):
                missing += not is_in[index] & 1
        page += count
    return min(size, missing * page_size)


def page_in(const uint8_t[::1] mapped not None):
    """Starts reading these bytes, and does not wait for them."""
    with nogil:
        start_paging_in(&mapped[0], mapped.shape[0])


def unmap_pages(size_t address, size_t size):
    """Lets go of the whole pages in a part of a file's mapping. A later read maps them again."""
    cdef size_t page_size = getpagesize()
    cdef size_t first = (address + page_size - 1) // page_size, end = (address + size) // page_size
    if first < end:
        with nogil:
            madvise(<void*>(first * page_size), (end - first) * page_size, MADV_DONTNEED)


def restore_readahead(size_t address, size_t size):
    """Of a whole mapping, whatever it was advised before."""
    madvise(<void*>address, size, MADV_NORMAL)
