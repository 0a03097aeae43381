/* HAMi's variables. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "grant.h"

#define MEMORY_VARIABLE "CUDA_DEVICE_MEMORY_LIMIT"
#define COMPUTE_VARIABLE "CUDA_DEVICE_SM_LIMIT"
#define POLICY_VARIABLE "GPU_CORE_UTILIZATION_POLICY"
#define PRIORITY_VARIABLE "CUDA_TASK_PRIORITY"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *variable_for(const char *name, int index) {
    char indexed[64];
    snprintf(indexed, sizeof indexed, "%s_%d", name, index);
    return variable(indexed) ?: variable(name);
}

/* Not strtod, which would follow the program's locale. Returns what follows the number, or NULL. */
static const char *read_decimal(const char *text, double *out) {
    if (!isdigit((unsigned char)*text)) return NULL;
    for (*out = 0; isdigit((unsigned char)*text); text++) *out = 10 * *out + (*text - '0');
    if (*text == '.')
        for (double place = 0.1; isdigit((unsigned char)*++text); place /= 10) *out += place * (*text - '0');
    return text;
}

static bool read_bytes(const char *text, int64_t *out) {
    static const char units[] = "kKmMgGtT";
    double number;
    if (!(text = read_decimal(text, &number))) return false;
    const char *unit = *text ? strchr(units, *text) : NULL;
    if (unit) {
        number *= (double)((int64_t)1024 << 10 * ((unit - units) / 2));
        text += text[1] == 'i' || text[1] == 'I' ? 2 : 1;
    }
    if (*text == 'b' || *text == 'B') text++;
    if (*text || number > 1e18) return false;
    *out = (int64_t)number;
    return true;
}

static bool read_whole(const char *text, int *out) {
    double number;
    if (!(text = read_decimal(text, &number)) || *text || number > 1e6 || number != (int)number) return false;
    *out = (int)number;
    return true;
}

/* The lower of two limits, where 0 is none. */
static int64_t stricter(int64_t a, int64_t b) { return a && b ? aq_min(a, b) : a | b; }

bool aq_environment_limits(void) {
    for (int index = 0; index < AQ_MAX_GPUS; index++)
        if (variable_for(MEMORY_VARIABLE, index) || variable_for(COMPUTE_VARIABLE, index)) return true;
    return variable(PRIORITY_VARIABLE);
}

const char *aq_lower_by_environment(struct aq_share *share, int index, bool granted) {
    const char *text, *policy = variable(POLICY_VARIABLE) ?: "";
    int64_t memory = 0;
    int percent = 0, rank = 1;
    if ((text = variable_for(MEMORY_VARIABLE, index)) && !read_bytes(text, &memory)) return MEMORY_VARIABLE;
    if ((text = variable_for(COMPUTE_VARIABLE, index)) && !read_whole(text, &percent)) return COMPUTE_VARIABLE;
    if ((text = variable(PRIORITY_VARIABLE)) && !read_whole(text, &rank)) return PRIORITY_VARIABLE;

    share->memory = stricter(share->memory, memory);
    if (percent >= 100 || strcasecmp(policy, "disable") == 0) percent = 0;
    if (granted && !share->percent) /* naming a percent here would claim a guarantee that nobody booked */
        share->cap = (int)stricter(share->cap, percent);
    else
        share->percent = (int)stricter(share->percent, percent);
    if (share->percent < 100 && (share->cap || strcasecmp(policy, "force") == 0))
        share->cap = (int)stricter(share->cap, share->percent);

    enum aq_priority asked = rank == 0 ? AQ_PRIORITY_HIGH : rank == 1 ? AQ_PRIORITY_NORMAL : AQ_PRIORITY_LOW;
    if (!granted || (text && asked < share->priority)) share->priority = asked;
    return NULL;
}
