#include "grant.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum { LARGEST_GRANT = 16384 };

static const char *value_of(const char *word, const char *key) {
    size_t length = strlen(key);
    return strncmp(word, key, length) == 0 && word[length] == '=' ? word + length + 1 : NULL;
}

static bool read_number(const char *text, int64_t most, int64_t *out) {
    size_t digits = strspn(text, "0123456789");
    if (digits == 0 || digits > 18 || text[digits]) return false;
    *out = strtoll(text, NULL, 10);
    return *out <= most;
}

/* Both names become parts of a path. */
static bool copy_name(const char *text, char *out, size_t size) {
    size_t length = strspn(text, NAME_CHARACTERS);
    if (length == 0 || length >= size || text[length] || text[0] == '.') return false;
    memcpy(out, text, length + 1);
    return true;
}

static bool parse_gpu(char *line, char *uuid, struct aq_share *share) {
    int64_t memory = 0, percent = 0, burst = 0;
    enum aq_priority priority = AQ_PRIORITY_NORMAL;
    for (char *rest, *word = strtok_r(line, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        const char *value;
        if ((value = value_of(word, "gpu")) && !copy_name(value, uuid, AQ_UUID_SIZE)) return false;
        if ((value = value_of(word, "memory")) && !read_number(value, INT64_MAX, &memory)) return false;
        if ((value = value_of(word, "compute")) && !read_number(value, 100, &percent)) return false;
        if ((value = value_of(word, "burst")) && !read_number(value, 1, &burst)) return false;
        if ((value = value_of(word, "priority"))) {
            if (strcmp(value, "low") == 0)
                priority = AQ_PRIORITY_LOW;
            else if (strcmp(value, "high") == 0)
                priority = AQ_PRIORITY_HIGH;
            else if (strcmp(value, "normal") != 0)
                return false;
        }
    }
    *share = (struct aq_share){memory, (int)percent, burst || percent == 100 ? 0 : (int)percent, priority};
    return true;
}

const char *aq_parse_grant(char *text, struct aq_grant *grant) {
    memset(grant, 0, sizeof *grant);
    char *rest, *line = strtok_r(text, "\n", &rest);
    const char *value = line ? value_of(line, "aliquot-grant") : NULL;
    if (!value) return "it is not a grant file";
    if (strcmp(value, "1") != 0) return "it comes from a newer Aliquot than this limiter";

    /* Unknown keys are skipped, so that a later release can add some without a new version. */
    while ((line = strtok_r(NULL, "\n", &rest))) {
        if ((value = value_of(line, "tenant")) && !copy_name(value, grant->tenant, sizeof grant->tenant))
            return "its tenant is malformed";
        if (!value_of(line, "gpu")) continue;
        if (grant->gpu_count == AQ_MAX_GPUS) return "it names too many GPUs";
        size_t index = grant->gpu_count++;
        if (!parse_gpu(line, grant->gpus[index].uuid, &grant->gpus[index].share)) return "a share is malformed";
    }
    return grant->tenant[0] && grant->gpu_count ? NULL : "it lacks a tenant or a GPU";
}

const char *aq_read_grant(const char *path, struct aq_grant *grant) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return strerror(errno);
    char *text = calloc(1, LARGEST_GRANT + 1);
    ssize_t length = text ? read(fd, text, LARGEST_GRANT) : -1;
    const char *problem = length < 0                ? strerror(errno)
                          : length == LARGEST_GRANT ? "it is too large"
                                                    : aq_parse_grant(text, grant);
    free(text);
    close(fd);
    return problem;
}

int aq_find_granted(const struct aq_grant *grant, const char *uuid) {
    for (size_t i = 0; i < grant->gpu_count; i++)
        if (strcmp(grant->gpus[i].uuid, uuid) == 0) return (int)i;
    return -1;
}
