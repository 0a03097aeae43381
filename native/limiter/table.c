#include "table.h"

#include <stdlib.h>

#include "os.h"

static size_t home_of(const struct aq_table *table, uint64_t key) {
    return aq_mix(key) & (table->capacity - 1);
}

static struct aq_entry *place_of(const struct aq_table *table, uint64_t key) {
    size_t index = home_of(table, key);
    while (table->entries[index].key && table->entries[index].key != key)
        index = (index + 1) & (table->capacity - 1);
    return &table->entries[index];
}

AQ_RARE static bool grow(struct aq_table *table) {
    struct aq_table larger = {.capacity = table->capacity ? 2 * table->capacity : 64, .count = table->count};
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (!larger.entries) return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].key) *place_of(&larger, table->entries[i].key) = table->entries[i];
    free(table->entries);
    *table = larger;
    return true;
}

struct aq_entry *aq_table_find(const struct aq_table *table, uint64_t key) {
    if (table->count == 0) return NULL;
    struct aq_entry *entry = place_of(table, key);
    return entry->key ? entry : NULL;
}

struct aq_entry *aq_table_add(struct aq_table *table, uint64_t key) {
    if (2 * table->count >= table->capacity && !grow(table)) return NULL;
    struct aq_entry *entry = place_of(table, key);
    if (!entry->key) {
        *entry = (struct aq_entry){.key = key};
        table->count++;
    }
    return entry;
}

void aq_table_remove(struct aq_table *table, struct aq_entry *entry) {
    /* Closing the gap, in place of leaving a marker, keeps lookups short after any amount of churn. */
    size_t mask = table->capacity - 1, gap = (size_t)(entry - table->entries);
    for (size_t next = (gap + 1) & mask; table->entries[next].key; next = (next + 1) & mask) {
        size_t displacement = (next - home_of(table, table->entries[next].key)) & mask;
        if (displacement >= ((next - gap) & mask)) {
            table->entries[gap] = table->entries[next];
            gap = next;
        }
    }
    table->entries[gap].key = 0;
    table->count--;
}
