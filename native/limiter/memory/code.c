/* A library that has been loaded lazily cannot be unloaded again without spoiling the program's handles. So its
 * variables are read from its image, and promised before any call that may load it. */
#include "code.h"

#include <stdlib.h>
#include <strings.h>

#include "images.h"
#include "ledger.h"
#include "process.h"

struct aq_code {
    const void *handle;
    struct aq_image image;
    const void *unread; /* a library's image, if the program keeps it; most are never used */
    bool is_module, eager;
    struct aq_table kernels;
};

/* From handles to the code that they belong to, which is in `owner`. Modules are listed only while charged. */
static struct aq_table codes, kernels;

static struct aq_code *code_in(const struct aq_table *table, const void *handle) {
    struct aq_entry *entry = aq_table_find(table, (uintptr_t)handle);
    return entry ? (struct aq_code *)entry->owner : NULL;
}

static bool list(struct aq_table *table, const void *handle, const struct aq_code *code) {
    struct aq_entry *entry = aq_table_add(table, (uintptr_t)handle);
    if (entry) entry->owner = (uintptr_t)code;
    return entry;
}

/* A handle that the driver has given out again may already belong to other code. */
static void unlist(struct aq_table *table, uint64_t handle, const struct aq_code *code) {
    struct aq_entry *entry = aq_table_find(table, handle);
    if (entry && entry->owner == (uintptr_t)code) aq_table_remove(table, entry);
}

static struct aq_image read_image(const void *image, const char *path) {
    int major = 0, minor = 0;
    CUdevice device = (aq_current_gpu() ?: aq_devices[0])->device;
    aq_cuda.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    aq_cuda.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    int architecture = 10 * major + minor;
    return path ? aq_read_image_file(path, architecture) : aq_read_image(image, AQ_UNKNOWN_LENGTH, architecture);
}

static bool is_large(const struct aq_code *code) { return aq_max(code->image.globals, code->image.managed) > AQ_LEAST_PROMISE; }

static bool is_charged(const struct aq_code *code, const struct aq_context *context) {
    bool heap_to_come = code->image.uses_heap && !context->uses_heap && (context->heap > 0 || !code->image.unreadable);
    return !heap_to_come && (!is_large(code) || code_in(&context->loaded, code));
}

static bool charge(const struct aq_code *code, struct aq_context *context) {
    if (is_large(code) && !code_in(&context->loaded, code)) {
        struct aq_promise plain = {.context = context, .owner = code, .bytes = code->image.globals};
        struct aq_promise managed = {.context = context, .owner = code, .bytes = code->image.managed, .managed = true};
        for (const struct aq_context *other = aq_contexts; other; other = other->next)
            if (code_in(&other->loaded, code)) managed.bytes = 0; /* all contexts share one copy */
        /* A library that the driver loads into each new context was part of that context's price. */
        if (code->eager && code->handle) plain.bytes = 0;
        if (!aq_promise(context->gpu, plain) || !aq_promise(context->gpu, managed) ||
            (code->image.uses_heap && !aq_expect_heap(context, !code->image.unreadable))) {
            aq_withdraw(context->gpu, context, code);
            return false;
        }
        list(&context->loaded, code, code);
    }
    return !code->image.uses_heap || aq_expect_heap(context, !code->image.unreadable);
}

static void discard(struct aq_code *code) {
    for (struct aq_context *context = aq_contexts; context; context = context->next) {
        if (code_in(&context->loaded, code)) aq_withdraw(context->gpu, context, code);
        unlist(&context->loaded, (uintptr_t)code, code);
    }
    for (size_t i = 0; i < code->kernels.capacity; i++) unlist(&kernels, code->kernels.entries[i].key, code);
    unlist(&codes, (uintptr_t)code->handle, code);
    free(code->kernels.entries);
    free(code);
}

void aq_code_enters(struct aq_gpu *gpu, CUcontext handle) {
    pthread_mutex_lock(&aq_code_lock);
    struct aq_context *context = aq_add_context(gpu, handle);
    for (size_t i = 0; context && i < codes.capacity; i++) {
        const struct aq_code *code = codes.entries[i].key ? (struct aq_code *)codes.entries[i].owner : NULL;
        if (code && code->eager) context->uses_heap |= code->image.uses_heap;
    }
    pthread_mutex_unlock(&aq_code_lock);
}

void aq_code_leaves(struct aq_gpu *gpu, CUcontext handle) {
    pthread_mutex_lock(&aq_code_lock);
    struct aq_context *context = aq_find_context(gpu, handle);
    if (context && context->handle == handle) {
        for (struct aq_entry *entry = context->loaded.entries; entry < context->loaded.entries + context->loaded.capacity; entry++)
            while (entry->key && ((struct aq_code *)entry->owner)->is_module && ((struct aq_code *)entry->owner)->handle)
                discard((struct aq_code *)entry->owner);
        aq_remove_context(context);
    }
    pthread_mutex_unlock(&aq_code_lock);
}

int64_t aq_eager_bytes(void) {
    int64_t bytes = 0;
    pthread_mutex_lock(&aq_code_lock);
    for (size_t i = 0; i < codes.capacity; i++) {
        const struct aq_code *code = codes.entries[i].key ? (struct aq_code *)codes.entries[i].owner : NULL;
        if (code && code->eager) bytes = aq_round_up((uint64_t)(bytes + code->image.globals), 1);
    }
    pthread_mutex_unlock(&aq_code_lock);
    return bytes;
}

/* Loading and unloading */

static CUresult begin_load(struct aq_code **out, struct aq_code draft) {
    struct aq_code *code = *out = malloc(sizeof *code);
    if (!code) return CUDA_ERROR_OUT_OF_MEMORY;
    *code = draft;
    bool fits = true;
    pthread_mutex_lock(&aq_code_lock);
    const struct aq_context *current = code->is_module ? aq_current_context() : NULL;
    for (struct aq_context *context = aq_contexts; context && fits; context = context->next)
        if (code->eager || context == current) fits = charge(code, context);
    if (!fits) discard(code);
    pthread_mutex_unlock(&aq_code_lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Instructions, and variables that could not be read from the image, show only now. False if they do not fit. */
static bool end_load(struct aq_code *code, const void *handle) {
    bool loaded = handle && (code->is_module || code->eager), fits = true;
    struct aq_gpu *only = code->is_module ? aq_current_gpu() : NULL;
    pthread_mutex_lock(&aq_code_lock);
    code->handle = handle;
    if (!handle || (code->is_module && !is_large(code)) || !list(&codes, handle, code)) discard(code);
    pthread_mutex_unlock(&aq_code_lock);
    aq_note_possible_growth();
    for (int device = 0; loaded && device < aq_device_count; device++) {
        struct aq_gpu *gpu = aq_devices[device];
        if (!gpu->file.slot || (only && gpu != only)) continue;
        int64_t growth = aq_settle(gpu);
        fits &= growth <= 0 || aq_may_keep(gpu, growth);
    }
    return fits;
}

static CUresult refuse_unloaded(void) {
    for (int device = 0; device < aq_device_count; device++)
        if (aq_devices[device]->file.slot) aq_settle(aq_devices[device]);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult aq_begin_module(struct aq_code **code, const void *image, const char *path) {
    *code = NULL;
    return aq_limiting() ? begin_load(code, (struct aq_code){.image = read_image(image, path), .is_module = true}) : CUDA_SUCCESS;
}

CUresult aq_end_module(struct aq_code *code, CUresult status, const CUmodule *module) {
    if (!code || end_load(code, status == CUDA_SUCCESS ? *module : NULL)) return status;
    aq_unload_module(aq_cuda.cuModuleUnload, *module);
    return refuse_unloaded();
}

static bool variables_load_eagerly(void) {
    const char *data = getenv("CUDA_MODULE_DATA_LOADING");
    CUmoduleLoadingMode mode = CU_MODULE_LAZY_LOADING;
    if (aq_cuda.cuModuleGetLoadingMode) aq_cuda.cuModuleGetLoadingMode(&mode);
    return mode == CU_MODULE_EAGER_LOADING || (data && strcasecmp(data, "EAGER") == 0);
}

CUresult aq_begin_library(struct aq_code **code, const void *image, const char *path, const CUlibraryOption *options,
                          void *const *values, unsigned count) {
    *code = NULL;
    if (!aq_limiting()) return CUDA_SUCCESS;
    struct aq_code draft = {.eager = variables_load_eagerly()};
    for (unsigned i = 0; options && values && i < count; i++)
        if (options[i] == CU_LIBRARY_BINARY_IS_PRESERVED && values[i] && !draft.eager) draft.unread = image;
    if (!draft.unread) draft.image = read_image(image, path);
    return begin_load(code, draft);
}

CUresult aq_end_library(struct aq_code *code, CUresult status, const CUlibrary *library) {
    if (!code || end_load(code, status == CUDA_SUCCESS ? *library : NULL)) return status;
    aq_unload_library(aq_cuda.cuLibraryUnload, *library);
    return refuse_unloaded();
}

/* Its handles can be given out again the moment that it is gone, so it is looked up first. */
static struct aq_code *begin_unload(const void *handle) {
    if (!aq_limiting()) return NULL;
    pthread_mutex_lock(&aq_code_lock);
    struct aq_code *code = code_in(&codes, handle);
    unlist(&codes, (uintptr_t)handle, code);
    if (code) code->handle = NULL;
    pthread_mutex_unlock(&aq_code_lock);
    return code;
}

static CUresult end_unload(struct aq_code *code, const void *handle, CUresult status) {
    if (!aq_limiting()) return status;
    pthread_mutex_lock(&aq_code_lock);
    if (code && (status == CUDA_SUCCESS || !list(&codes, code->handle = handle, code))) discard(code);
    aq_forget_ready_kernels();
    pthread_mutex_unlock(&aq_code_lock);
    aq_note_possible_growth();
    return status;
}

CUresult aq_unload_module(AQ_REAL(cuModuleUnload) real, CUmodule module) {
    struct aq_code *code = begin_unload(module);
    return end_unload(code, module, real(module));
}

CUresult aq_unload_library(AQ_REAL(cuLibraryUnload) real, CUlibrary library) {
    struct aq_code *code = begin_unload(library);
    return end_unload(code, library, real(library));
}

CUresult aq_kernels_found(CUresult status, const CUkernel *found, unsigned count, CUlibrary library) {
    if (status != CUDA_SUCCESS || !aq_limiting()) return status;
    unsigned existing = count; /* the program's list may be longer */
    if (count > 1) aq_cuda.cuLibraryGetKernelCount(&existing, library);
    pthread_mutex_lock(&aq_code_lock);
    struct aq_code *code = code_in(&codes, library);
    for (unsigned i = 0; code && i < count && i < existing; i++)
        if (found[i] && list(&code->kernels, found[i], code)) list(&kernels, found[i], code);
    pthread_mutex_unlock(&aq_code_lock);
    return status;
}

/* Using what is loaded lazily */

/* Returns with the lock held. Reading takes milliseconds, so it is done without. */
static struct aq_code *lock_and_read(const struct aq_table *table, const void *handle) {
    pthread_mutex_lock(&aq_code_lock);
    struct aq_code *code = code_in(table, handle);
    const void *unread = code ? code->unread : NULL;
    if (!unread) return code;
    pthread_mutex_unlock(&aq_code_lock);
    struct aq_image image = read_image(unread, NULL);
    pthread_mutex_lock(&aq_code_lock);
    if ((code = code_in(table, handle)) && code->unread == unread) {
        code->image = image;
        code->unread = NULL;
    }
    return code;
}

static CUresult use(const struct aq_table *table, const void *handle) {
    if (!aq_limiting()) return CUDA_SUCCESS;
    const struct aq_code *code = lock_and_read(table, handle);
    struct aq_context *context = code ? aq_current_context() : NULL;
    bool fits = !context || charge(code, context);
    pthread_mutex_unlock(&aq_code_lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult aq_use_library(CUlibrary library) { return use(&codes, library); }

CUresult aq_use_kernel(const void *kernel) { return aq_kernel_is_ready((CUfunction)kernel) ? CUDA_SUCCESS : use(&kernels, kernel); }

/* Loads the kernel into the current context, as its launch would. Negative if the driver will refuse it. */
static int frame_of(CUfunction kernel, bool from_library) {
    if (!aq_cuda.cuFuncGetAttribute) return 0;
    int frame = -1;
    CUfunction function = kernel;
    if (from_library && aq_cuda.cuKernelGetFunction(&function, (CUkernel)kernel) != CUDA_SUCCESS) return -1;
    CUresult status = aq_cuda.cuFuncGetAttribute(&frame, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    /* The runtime can come by a library's kernels without a call that we see. */
    bool other_kind = status == CUDA_ERROR_INVALID_HANDLE || status == CUDA_ERROR_INVALID_VALUE;
    if (other_kind && !from_library && aq_cuda.cuKernelGetFunction) return frame_of(kernel, true);
    return status == CUDA_SUCCESS ? frame : -1;
}

static CUresult prepare_in_current_context(CUfunction kernel) {
    CUresult status = use(&kernels, kernel);
    if (status != CUDA_SUCCESS) return status;
    pthread_mutex_lock(&aq_code_lock);
    bool from_library = code_in(&kernels, kernel);
    pthread_mutex_unlock(&aq_code_lock);
    int frame = frame_of(kernel, from_library);
    aq_note_possible_growth();

    pthread_mutex_lock(&aq_code_lock);
    struct aq_context *context = aq_current_context();
    bool fits = !context || aq_expect_frame(context, frame), ready = fits && frame >= 0;
    /* A library's kernel has one handle for all contexts. */
    const struct aq_code *code = code_in(&kernels, kernel);
    for (const struct aq_context *other = aq_contexts; code && other; other = other->next)
        ready &= frame <= other->stack && is_charged(code, other);
    if (ready) aq_note_ready_kernel(kernel);
    pthread_mutex_unlock(&aq_code_lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult aq_prepare_kernel(CUfunction kernel, CUcontext handle) {
    CUcontext current = NULL;
    if (!kernel || !aq_limiting() || aq_kernel_is_ready(kernel)) return CUDA_SUCCESS;
    aq_cuda.cuCtxGetCurrent(&current);
    bool elsewhere = handle && handle != current;
    if (elsewhere ? aq_cuda.cuCtxPushCurrent_v2(handle) != CUDA_SUCCESS : !current) return CUDA_SUCCESS;
    CUstreamCaptureMode mode = aq_relax_capture();
    CUresult status = prepare_in_current_context(kernel);
    aq_restore_capture(mode);
    if (elsewhere) aq_cuda.cuCtxPopCurrent_v2(&current);
    return status;
}

CUresult aq_prepare_first_launch(CUfunction kernel, CUstream stream) {
    CUcontext context = NULL;
    if (!aq_limiting()) return CUDA_SUCCESS;
    bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    if (!is_default && aq_cuda.cuStreamGetCtx(stream, &context) != CUDA_SUCCESS) context = NULL;
    return aq_prepare_kernel(kernel, context);
}
