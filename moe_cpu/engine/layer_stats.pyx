"""Counts by layer. layer_stats.pxd has the interface."""
from libc.stdlib cimport calloc, free


cdef LayerStats* stats_of_layer(StatsByLayer* table, int64_t index, int experts) noexcept nogil:
    cdef LayerStats** link = &table.buckets[index % LAYER_BUCKETS]
    while link[0] and (link[0].index != index or link[0].experts != experts):
        link = &link[0].next
    if link[0] == NULL:
        link[0] = <LayerStats*>calloc(1, sizeof(LayerStats) + experts * sizeof(int64_t))
        if link[0]:
            link[0].index, link[0].experts = index, experts
            link[0].expert_tokens = <int64_t*>(link[0] + 1)
    return link[0]


cdef void clear_layers(StatsByLayer* table) noexcept nogil:
    cdef LayerStats* layer
    cdef int bucket
    for bucket in range(LAYER_BUCKETS):
        while table.buckets[bucket]:
            layer, table.buckets[bucket] = table.buckets[bucket], table.buckets[bucket].next
            free(layer)


cdef dict report_layers(const StatsByLayer* table):
    """Where two models with different counts of experts have an index, the later one shows."""
    cdef const LayerStats* layer
    cdef int bucket, expert
    layers = {}
    for bucket in range(LAYER_BUCKETS):
        layer = table.buckets[bucket]
        while layer:
            counts = layers[layer.index] = <dict>layer.counts
            counts["seconds_waited"] = counts.pop("nanoseconds_waited") / 1e9
            counts["tokens_per_expert"] = [
                layer.expert_tokens[expert] for expert in range(layer.experts)
            ]
            layer = layer.next
    return dict(sorted(layers.items()))
