#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Where the value of `key` starts in the JSON object at `object`, or NULL. Nested keys do not count. */
const char *json_member(const char *object, const char *key);

/* Copies the JSON string at `value`. Fails for NULL, other types, escapes and lack of room. */
bool json_text(const char *value, char *out, size_t room);
