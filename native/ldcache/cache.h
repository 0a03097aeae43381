#pragma once

#include <stddef.h>

/* A new ld.so.cache: `old` with the libraries at `paths` in place of any namesakes. `old` is not
 * trusted, may be empty, and has a zero byte after its end. Returns NULL if it is not a cache. */
char *cache_with(const char *old, size_t old_size, char **paths, size_t count, size_t *size);
