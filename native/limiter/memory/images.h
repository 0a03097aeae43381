/* What a module or library will take once it is loaded, read from its PTX, cubin or fat binary.
 * The driver has no call that tells this beforehand. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An image that cannot be read has no variables and may use the heap. The driver alone judges if it is valid. */
struct aq_image {
    int64_t globals, managed; /* bytes of variables */
    bool uses_heap;           /* its kernels call malloc */
    bool unreadable;
};

/* For an image in memory, whose length only its own headers give. */
#define AQ_UNKNOWN_LENGTH ((size_t)1 << 46)

/* Loads the system's libraries for compressed images, where it has them. Reading must not call the loader: the
 * runtime loads an image under a lock for which a constructor, which holds the loader's, may be waiting. */
void aq_find_unpackers(void);

/* `architecture`, such as 90, picks among the entries of a fat binary. */
struct aq_image aq_read_image(const void *bytes, size_t length, int architecture);
struct aq_image aq_read_image_file(const char *path, int architecture);
