/* The functions that programs call in place of the driver's. */
#include "activity.h"
#include "compute/copies.h"
#include "compute/launches.h"
#include "graphs/hooks.h"
#include "lifecycle.h"
#include "lookup.h"
#include "memory/caches.h"
#include "memory/checkpoints.h"
#include "memory/code.h"
#include "memory/hooks.h"
#include "memory/ledger.h"
#include "memory/narrow.h"
#include "process.h"
#include "queuing.h"
#include "swap/hooks.h"
#include "views.h"

#define EXPORT(library, table, type, absent, name, default_stream, parameters, result)                       \
    __attribute__((visibility("default"))) type name parameters {                                            \
        if (AQ_SELDOM(!aq_have(library)) || AQ_SELDOM(!table.name)) return absent;                           \
        AQ_REAL(name) real = table.name;                                                                     \
        __attribute__((unused)) const CUstream null_stream = default_stream;                                 \
        return result;                                                                                       \
    }

#define CUDA_EXPORT(...) EXPORT(AQ_CUDA, aq_cuda, CUresult, CUDA_ERROR_NOT_FOUND, __VA_ARGS__)
#define HOOK(name, parameters, result) CUDA_EXPORT(name, NULL, parameters, result)
#define STREAM_HOOK(name, suffix, parameters, result)                                                        \
    CUDA_EXPORT(name, CU_STREAM_LEGACY, parameters, result)                                                  \
    CUDA_EXPORT(name##suffix, CU_STREAM_PER_THREAD, parameters, result)
#define NVML_HOOK(name, parameters, result)                                                                  \
    EXPORT(AQ_NVML, aq_nvml, nvmlReturn_t, NVML_ERROR_LIBRARY_NOT_FOUND, name, NULL, parameters, result)

#define STREAM(s) ((CUstream)(s) ?: null_stream)

#define MAY_GROW(call)                                                                                       \
    ({                                                                                                       \
        CUresult status = call;                                                                              \
        aq_note_possible_growth();                                                                           \
        status;                                                                                              \
    })
#define GROWING(arguments) MAY_GROW(real arguments)
#define WORKING(call) (aq_note_work(), MAY_GROW(call))
#define LAUNCHING(arguments) WORKING(AQ_QUEUING(real arguments))

#define GATED(s, work, arguments) GATED_THEN(s, work, (void)0, arguments)
#define GATED_THEN(s, work, before_call, arguments)                                                          \
    AQ_RESIDENT_ON(STREAM(s), IN_TURN(s, work, (before_call, WORKING(real arguments))))
#define LAUNCHED_IN_TURN(s, work, arguments) IN_TURN(s, work, LAUNCHING(arguments))
#define IN_TURN(s, work, call)                                                                               \
    ({                                                                                                       \
        struct aq_lane *to_close = aq_any_gate_on() ? aq_gate_enter(STREAM(s), work) : NULL;                 \
        CUresult outcome = call;                                                                             \
        if (to_close) aq_gate_leave(to_close, outcome == CUDA_SUCCESS);                                      \
        outcome;                                                                                             \
    })

/* Most launches have nothing to prepare and no latch to pass, and many no gate. Each case gets code of its own. */
#define LAUNCHED(f, s, work, arguments)                                                                      \
    (AQ_SELDOM(!aq_kernel_is_ready(f) || aq_elastic)                                                         \
         ? aq_prepare_launch(f, s) ?: AQ_RESIDENT_ON(STREAM(s), LAUNCHED_IN_TURN(s, work, arguments))        \
     : AQ_SELDOM(aq_any_gate_on()) ? LAUNCHED_IN_TURN(s, work, arguments)                                    \
                                   : LAUNCHING(arguments))

#define LAUNCHED_GRAPH(exec, s)                                                                              \
    ({                                                                                                       \
        bool has_doors = false;                                                                              \
        if (aq_plan_graph(exec, STREAM(s), &has_doors)) real = aq_launch_graph;                              \
        LAUNCHED_IN_TURN(s, aq_graph_work(exec, has_doors), (exec, STREAM(s)));                              \
    })

/* One kernel on each of several GPUs. They must start together, so each passes its gate before any is launched. */
static CUresult launch_on_each(AQ_REAL(cuLaunchCooperativeKernelMultiDevice) real, CUDA_LAUNCH_PARAMS *all,
                               unsigned count, unsigned flags) {
    struct aq_lane *to_close[AQ_MAX_GPUS] = {0};
    unsigned known = all && count <= AQ_MAX_GPUS ? count : 0;
    for (unsigned i = 0; i < known; i++)
        if (aq_prepare_launch(all[i].function, all[i].hStream) != CUDA_SUCCESS) return CUDA_ERROR_OUT_OF_MEMORY;
    for (const CUDA_LAUNCH_PARAMS *one = all; one < all + known && one->hStream && aq_any_gate_on(); one++) {
        unsigned threads = one->blockDimX * one->blockDimY * one->blockDimZ;
        struct aq_work work = aq_kernel_work(one->function, one->gridDimX, one->gridDimY, one->gridDimZ, threads);
        to_close[one - all] = aq_gate_enter(one->hStream, work);
    }
    CUresult outcome = LAUNCHING((all, count, flags));
    for (unsigned i = 0; i < known; i++)
        if (to_close[i]) aq_gate_leave(to_close[i], outcome == CUDA_SUCCESS);
    return outcome;
}

#define LOADING_MODULE(image, path, arguments)                                                               \
    ({                                                                                                       \
        struct aq_code *code;                                                                                \
        aq_begin_module(&code, image, path) ?: aq_end_module(code, real arguments, out);                     \
    })
#define LOADING_LIBRARY(image, path, arguments)                                                              \
    ({                                                                                                       \
        struct aq_code *code;                                                                                \
        aq_begin_library(&code, image, path, options, values, count) ?: aq_end_library(code, real arguments, out); \
    })

#define CAPTURING(call) (aq_before_capture(), aq_capture_began(call))
#define ENDING_CAPTURE(s, call)                                                                              \
    ({                                                                                                       \
        bool was_capturing = aq_is_capturing(STREAM(s));                                                     \
        aq_capture_ended(was_capturing, STREAM(s), call);                                                    \
    })

#define BREAK(s) (aq_any_gate_on() ? aq_gate_break(STREAM(s)) : (void)0)
#define WAITING(s, arguments) (BREAK(s), AQ_QUEUING(real arguments))
#define RECORDING(s, event, arguments)                                                                       \
    (aq_any_gate_on() ? aq_gate_record(STREAM(s), event) : (void)0, AQ_QUEUING(real arguments))
#define REST(s) aq_gate_rest(STREAM(s), NULL)

#include "hooks.def"
