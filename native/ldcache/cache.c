/* glibc's ld.so.cache. The new file is a header, the entries, the whole old file, and our paths, so
 * whatever the old entries point at stays as it is and only offsets move. */
#include "cache.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "glibc-ld.so.cache1.1"
#define LEGACY_MAGIC "ld.so-1.7.0"
#define LITTLE_ENDIAN_FILE 2
#define HWCAPS_SECTION 1
#ifdef __aarch64__
#define NATIVE_LIBRARY 0x0a03
#else
#define NATIVE_LIBRARY 0x0303
#endif

struct header {
    char magic[sizeof MAGIC - 1];
    uint32_t count, strings_size, flags, extension, unused[3];
};

/* `name` and `path` are offsets from the header. */
struct entry {
    uint32_t flags, name, path, os_version;
    uint64_t hwcap;
};

static uint32_t word_at(const char *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static void add_to_word(char *at, size_t amount) {
    uint32_t word = word_at(at) + (uint32_t)amount;
    memcpy(at, &word, sizeof word);
}

static size_t aligned(size_t size) { return (size + 7) & ~(size_t)7; }

/* The order of the loader's binary search: runs of digits count as numbers, and come after all else. */
static int compare_names(const char *a, const char *b) {
    while (*a) {
        bool a_digit = isdigit((unsigned char)*a), b_digit = isdigit((unsigned char)*b);
        if (a_digit != b_digit) return a_digit ? 1 : -1;
        if (a_digit) {
            unsigned long left = strtoul(a, (char **)&a, 10), right = strtoul(b, (char **)&b, 10);
            if (left != right) return left > right ? 1 : -1;
        } else if (*a++ != *b++) {
            return a[-1] - b[-1];
        }
    }
    return -*b;
}

/* Before glibc 2.32 a legacy table, of 12 bytes an entry, stands in front of the header. */
static bool find_header(const char *old, size_t size, struct header *header, size_t *start) {
    *start = 0;
    if (size == 0) return true;
    if (size >= 16 && memcmp(old, LEGACY_MAGIC, sizeof LEGACY_MAGIC - 1) == 0)
        *start = aligned(16 + (size_t)word_at(old + 12) * 12);
    if (*start + sizeof *header > size) return false;
    memcpy(header, old + *start, sizeof *header);
    return memcmp(header->magic, MAGIC, sizeof header->magic) == 0 &&
           *start + sizeof *header + header->count * sizeof(struct entry) <= size;
}

/* The extension is a magic number, a count, and sections of four words: tag, flags, offset, size. */
static bool move_extension(char *old, size_t size, size_t at, size_t file_shift, size_t string_shift) {
    if (at + 8 > size) return false;
    size_t sections = word_at(old + at + 4);
    if (sections > 16 || at + 8 + sections * 16 > size) return false;
    for (char *section = old + at + 8; sections--; section += 16) {
        size_t offset = word_at(section + 8), length = word_at(section + 12);
        if (offset + length > size) return false;
        for (size_t i = 0; word_at(section) == HWCAPS_SECTION && i + 4 <= length; i += 4)
            add_to_word(old + offset + i, string_shift);
        add_to_word(section + 8, file_shift);
    }
    return true;
}

/* Entries are in descending order of name. Returns the new count. */
static size_t put_entry(const char *file, struct entry *entries, size_t count, struct entry added) {
    size_t kept = 0, place = 0;
    for (size_t i = 0; i < count; i++) {
        int order = compare_names(file + entries[i].name, file + added.name);
        if (order == 0 && entries[i].flags == added.flags) continue;
        entries[kept++] = entries[i];
        if (order > 0) place = kept;
    }
    memmove(entries + place + 1, entries + place, (kept - place) * sizeof *entries);
    entries[place] = added;
    return kept + 1;
}

char *cache_with(const char *old, size_t old_size, char **paths, size_t count, size_t *size) {
    struct header header = {.flags = LITTLE_ENDIAN_FILE};
    size_t start;
    if (!find_header(old, old_size, &header, &start)) return NULL;
    size_t copy_at = sizeof header + (header.count + count) * sizeof(struct entry);
    size_t next_path = copy_at + old_size + 1;
    *size = next_path;
    for (size_t i = 0; i < count; i++) *size += strlen(paths[i]) + 1;
    char *file = calloc(1, *size);
    if (!file) return NULL;
    memcpy(file + copy_at, old, old_size);

    struct entry *entries = (struct entry *)(file + sizeof header);
    size_t total = header.count, shift = copy_at + start;
    bool sound = !header.extension || move_extension(file + copy_at, old_size, header.extension, copy_at, shift);
    for (size_t i = 0; i < total; i++) {
        memcpy(&entries[i], old + start + sizeof header + i * sizeof *entries, sizeof *entries);
        sound = sound && start + entries[i].name < old_size && start + entries[i].path < old_size;
        entries[i].name += shift;
        entries[i].path += shift;
    }
    if (!sound) {
        free(file);
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        const char *path = strcpy(file + next_path, paths[i]), *slash = strrchr(path, '/');
        struct entry added = {.flags = NATIVE_LIBRARY, .name = (slash ? slash + 1 : path) - file, .path = next_path};
        total = put_entry(file, entries, total, added);
        next_path += strlen(path) + 1;
    }
    memcpy(header.magic, MAGIC, sizeof header.magic);
    header.count = total;
    header.strings_size = *size - sizeof header - total * sizeof *entries;
    if (header.extension) header.extension += copy_at;
    memcpy(file, &header, sizeof header);
    return file;
}
