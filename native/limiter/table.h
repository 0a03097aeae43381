/* A hash table from non-zero handles or addresses to what the ledger knows about them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct aq_gpu;

struct aq_entry {
    uint64_t key;
    struct aq_gpu *gpu;
    uint64_t owner; /* the context, or for a mapping the allocation, that it belongs to */
    int64_t bytes;
    int32_t references;
    bool managed;
};

/* Starts out as all zeroes. The caller does the locking. */
struct aq_table {
    struct aq_entry *entries;
    size_t capacity, count;
};

/* Both results hold until the table next changes. */
struct aq_entry *aq_table_find(const struct aq_table *table, uint64_t key);
/* Finds the entry or adds a zeroed one. NULL when host memory has run out. */
struct aq_entry *aq_table_add(struct aq_table *table, uint64_t key);
/* May move a later entry into this place, so a scan that removes must look at the place again. */
void aq_table_remove(struct aq_table *table, struct aq_entry *entry);

static inline uint64_t aq_mix(uint64_t value) {
    value = (value ^ value >> 32) * 0x9e3779b97f4a7c15u;
    return value ^ value >> 29;
}

/* A place among `count`, which is a power of two above 1. Quicker than aq_mix. */
static inline size_t aq_spread(uint64_t value, size_t count) { return value * 0x9e3779b97f4a7c15u >> (64 - __builtin_ctzll(count)); }

static inline uint64_t aq_hash_text(const char *text) {
    uint64_t hash = 1;
    while (*text) hash = aq_mix(hash + (unsigned char)*text++);
    return hash;
}
