/* Just enough JSON to find two paths. The documents hold users' text, so a plain search will not do. */
#include "json.h"

#include <string.h>

static const char *skip_space(const char *at) { return at + strspn(at, " \t\r\n"); }

static const char *closing_quote(const char *opening) {
    const char *at = opening + 1;
    while (*at && *at != '"') at += (*at == '\\' && at[1]) ? 2 : 1;
    return *at ? at : NULL;
}

const char *json_member(const char *object, const char *key) {
    if (!object || *(object = skip_space(object)) != '{') return NULL;
    int depth = 1;
    for (const char *at = object + 1; *at && depth > 0; at++) {
        if (*at == '{' || *at == '[') depth++;
        if (*at == '}' || *at == ']') depth--;
        if (*at != '"') continue;
        const char *name = at + 1;
        if (!(at = closing_quote(at))) return NULL;
        const char *next = skip_space(at + 1);
        bool same = (size_t)(at - name) == strlen(key) && memcmp(name, key, strlen(key)) == 0;
        if (depth == 1 && *next == ':' && same) return skip_space(next + 1);
    }
    return NULL;
}

bool json_text(const char *value, char *out, size_t room) {
    const char *end = value && *value == '"' ? closing_quote(value) : NULL;
    if (!end) return false;
    size_t length = (size_t)(end - value - 1);
    if (length >= room || memchr(value, '\\', length + 1)) return false;
    memcpy(out, value + 1, length);
    out[length] = '\0';
    return true;
}
