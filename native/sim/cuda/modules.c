// Modules load at once into one context. Libraries load into each context when first used there, or with
// CUDA_MODULE_LOADING=EAGER into all of them at once.
#include "modules.h"

#include <stdio.h>

#include "ptx.h"

#define KERNEL_TIME (2 * MICROSECOND)

static const char *const known_kernels[] = {[SPIN] = "spin", [ADD] = "add", [WAIT_FOR] = "wait_for", [SET_FLAG] = "set_flag"};

struct CUlib_st {
  struct object object;
  char *text;
};

struct CUmod_st {
  struct object object;
  char *text;
  CUlibrary library;
  // In the order of their declarations.
  struct buffer **globals;
  size_t global_count;
  // A context's heap and its allocator are each the one variable of a module of the driver's own.
  enum role { PROGRAM, ALLOCATOR, HEAP } role;
};

// A library's kernel is the same record, with a library for its owner.
struct CUfunc_st {
  struct object object;
  void *owner;
  char *name;
  struct entry entry;
  enum behaviour behaviour;
  // Set one by one for the launch calls from before CUDA 4.
  char arguments[32];
  unsigned block[3];
};

static CUresult check_image(const void *image) {
  REQUIRE(image, INVALID_VALUE);
  bool is_compiled = !strncmp(image, "\177ELF", 4) || !strncmp(image, "\x50\xed\x55\xba", 4);
  REQUIRE(!is_compiled, NO_BINARY_FOR_GPU);
  REQUIRE(strstr(image, ".version"), INVALID_IMAGE);
  REQUIRE(strstr(image, ".target"), INVALID_PTX);
  return CUDA_SUCCESS;
}

static void free_functions(enum kind kind, void *owner) {
  EACH(CUfunction, function, kind) {
    if (function->owner != owner) continue;
    free(function->name);
    object_free(function);
  }
}

static void unload(CUmodule module) {
  free_functions(FUNCTION, module);
  for (size_t i = 0; i < module->global_count; i++) memory_free(module->globals[i]);
  free(module->globals);
  free(module->text);
  object_free(module);
}

void modules_unload_all(CUcontext context) {
  EACH(CUmodule, module, MODULE) if (module->object.context == context) unload(module);
}

static CUresult allocate_variable(CUcontext context, const struct declaration *variable, struct buffer **buffer) {
  if (!variable->managed) {
    TRY(memory_allocate(context, MAX(variable->size, 1), buffer));
    (*buffer)->kind = MODULE_GLOBAL;
    return CUDA_SUCCESS;
  }
  REQUIRE(*buffer = buffer_map(MANAGED, MAX(variable->size, 1), context->device, context), OUT_OF_MEMORY);
  device_usage(context->device)->managed_memory += (*buffer)->size;
  return CUDA_SUCCESS;
}

static CUresult load(CUcontext context, const char *text, CUmodule *result);

static CUresult provide(CUcontext context, enum role role, size_t size) {
  EACH(CUmodule, module, MODULE) if (module->role == role && module->object.context == context) return CUDA_SUCCESS;
  char text[64];
  CUmodule made;
  snprintf(text, sizeof text, ".global .b8 own[%zu];", size);
  TRY(load(context, text, &made));
  made->role = role;
  return CUDA_SUCCESS;
}

static CUresult load(CUcontext context, const char *text, CUmodule *result) {
  const struct gpu *gpu = device_gpu(context->device);
  size_t threads = (size_t)mps_multiprocessors(gpu) * gpu->threads_per_multiprocessor;
  if (strstr(text, "malloc,")) TRY(provide(context, ALLOCATOR, threads * 512));
  CUmodule module = object_new(MODULE, sizeof *module, context);
  struct declaration variable;
  for (const char *cursor = module->text = ptx_clean(text); ptx_next_global(&cursor, &variable);) {
    struct buffer *buffer;
    if (allocate_variable(context, &variable, &buffer)) {
      unload(module);
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    module->globals = resized(module->globals, (module->global_count + 1) * sizeof buffer);
    module->globals[module->global_count++] = buffer;
  }
  *result = module;
  return CUDA_SUCCESS;
}

static CUresult library_module(CUcontext context, CUlibrary library, CUmodule *result) {
  REQUIRE(is_a(LIBRARY, library), INVALID_HANDLE);
  EACH(CUmodule, module, MODULE) {
    if (module->library != library || module->object.context != context) continue;
    *result = module;
    return CUDA_SUCCESS;
  }
  TRY(load(context, library->text, result));
  (*result)->library = library;
  return CUDA_SUCCESS;
}

static bool loads_eagerly(void) {
  const char *mode = getenv("CUDA_MODULE_LOADING");
  return mode && !strcmp(mode, "EAGER");
}

CUresult libraries_load_eagerly(CUcontext context) {
  CUmodule module;
  if (loads_eagerly()) EACH(CUlibrary, library, LIBRARY) TRY(library_module(context, library, &module));
  return CUDA_SUCCESS;
}

static CUresult find_function(enum kind kind, struct object *owner, const char *text, const char *name, CUfunction *result) {
  REQUIRE(result && name, INVALID_VALUE);
  EACH(CUfunction, function, kind) {
    if (function->owner != owner || strcmp(function->name, name)) continue;
    *result = function;
    return CUDA_SUCCESS;
  }
  struct entry entry;
  REQUIRE(ptx_find_entry(text, name, &entry), NOT_FOUND);
  CUfunction function = *result = object_new(kind, sizeof *function, owner->context);
  function->owner = owner;
  function->name = text_copy(name, strlen(name));
  function->entry = entry;
  for (enum behaviour known = SPIN; known < COUNT(known_kernels); known++)
    if (!strcmp(name, known_kernels[known])) function->behaviour = known;
  return CUDA_SUCCESS;
}

static CUresult find_global(CUmodule module, const char *name, CUdeviceptr *address, size_t *size) {
  REQUIRE(name, INVALID_VALUE);
  struct declaration variable;
  struct buffer **buffer = module->globals;
  for (const char *cursor = module->text; ptx_next_global(&cursor, &variable); buffer++) {
    if (variable.name_length != strlen(name) || strncmp(variable.name, name, variable.name_length)) continue;
    if (address) *address = (*buffer)->base;
    if (size) *size = variable.size;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

// The arguments come either one by one or packed in a buffer, each aligned to its size.
static CUresult read_arguments(const struct entry *entry, void **parameters, void **extra, uint64_t *arguments) {
  const char *packed = NULL;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2)
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = extra[1];
  for (size_t i = 0, offset = 0, size; i < COUNT(entry->parameter_sizes) && (size = entry->parameter_sizes[i]); i++) {
    REQUIRE(!parameters != !packed, INVALID_VALUE);
    offset = round_up(offset, size);
    memcpy(&arguments[i], parameters ? parameters[i] : packed + offset, size);
    offset += size;
  }
  return CUDA_SUCCESS;
}

CUresult function_prepare(CUcontext context, CUfunction function, void **parameters, void **extra, struct work *work) {
  CUmodule module;
  if (is_a(KERNEL, function)) TRY(library_module(context, function->owner, &module));
  else REQUIRE(is_a(FUNCTION, function) && function->object.context == context, INVALID_HANDLE);
  *work = (struct work){.kind = RUN_KERNEL, .gpu_time = KERNEL_TIME, .kernel.behaviour = function->behaviour};
  TRY(read_arguments(&function->entry, parameters, extra, work->kernel.arguments));
  if (function->behaviour == SPIN) work->gpu_time = MAX(work->kernel.arguments[0], KERNEL_TIME);
  if (function->entry.calls_malloc) TRY(provide(context, HEAP, context->limits[CU_LIMIT_MALLOC_HEAP_SIZE]));
  if (function->entry.stack_size > context->limits[CU_LIMIT_STACK_SIZE])
    TRY(context_set_limit(context, CU_LIMIT_STACK_SIZE, function->entry.stack_size));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *result, const void *image) {
  ENTER_CONTEXT();
  REQUIRE(result, INVALID_VALUE);
  TRY(check_image(image));
  return load(context, image, result);
}

CUresult cuModuleLoadDataEx(CUmodule *result, const void *image, UNUSED unsigned count, UNUSED CUjit_option *options,
                            UNUSED void **values) {
  return cuModuleLoadData(result, image);
}

// The caller frees it. NULL if it cannot be read.
static char *read_file(const char *path) {
  FILE *file = path ? fopen(path, "re") : NULL;
  char *text = NULL;
  if (!file) return NULL;
  if (getdelim(&text, &(size_t){0}, 0, file) < 0) text = memset(resized(text, 1), 0, 1);
  fclose(file);
  return text;
}

CUresult cuModuleLoad(CUmodule *result, const char *path) {
  char *text = read_file(path);
  CUresult status = text ? cuModuleLoadData(result, text) : CUDA_ERROR_FILE_NOT_FOUND;
  free(text);
  return status;
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
  ENTER();
  REQUIRE(mode, INVALID_VALUE);
  *mode = loads_eagerly() ? CU_MODULE_EAGER_LOADING : CU_MODULE_LAZY_LOADING;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadFatBinary(CUmodule *result, const void *image) { return cuModuleLoadData(result, image); }

CUresult cuModuleUnload(CUmodule module) {
  ENTER_CONTEXT();
  engine_drain(context);
  REQUIRE(is_a(MODULE, module), INVALID_HANDLE);
  REQUIRE(!module->library, NOT_PERMITTED);
  unload(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *result, CUmodule module, const char *name) {
  ENTER();
  REQUIRE(is_a(MODULE, module), INVALID_HANDLE);
  return find_function(FUNCTION, &module->object, module->text, name, result);
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  ENTER();
  REQUIRE(is_a(MODULE, module), INVALID_HANDLE);
  return find_global(module, name, address, size);
}

static void unload_library(CUlibrary library) {
  EACH(CUmodule, module, MODULE) if (module->library == library) unload(module);
  free_functions(KERNEL, library);
  free(library->text);
  object_free(library);
}

CUresult cuLibraryLoadData(CUlibrary *result, const void *image, UNUSED CUjit_option *jit_options,
                           UNUSED void **jit_values, UNUSED unsigned jit_count, UNUSED CUlibraryOption *options,
                           UNUSED void **values, UNUSED unsigned count) {
  ENTER();
  REQUIRE(result, INVALID_VALUE);
  TRY(check_image(image));
  *result = object_new(LIBRARY, sizeof **result, NULL);
  (*result)->text = ptx_clean(image);
  CUresult status = CUDA_SUCCESS;
  EACH(CUcontext, context, CONTEXT) if (context->active && !status) status = libraries_load_eagerly(context);
  if (status) unload_library(*result);
  return status;
}

CUresult cuLibraryLoadFromFile(CUlibrary *result, const char *path, CUjit_option *jit_options, void **jit_values,
                               unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
  char *text = read_file(path);
  CUresult status = cuLibraryLoadData(result, text, jit_options, jit_values, jit_count, options, values, count);
  free(text);
  return status;
}

CUresult cuLibraryUnload(CUlibrary library) {
  ENTER();
  REQUIRE(is_a(LIBRARY, library), INVALID_VALUE);
  unload_library(library);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *result, CUlibrary library, const char *name) {
  ENTER();
  REQUIRE(is_a(LIBRARY, library), INVALID_HANDLE);
  return find_function(KERNEL, &library->object, library->text, name, (CUfunction *)result);
}

CUresult cuLibraryGetModule(CUmodule *result, CUlibrary library) {
  ENTER_CONTEXT();
  REQUIRE(result, INVALID_VALUE);
  return library_module(context, library, result);
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
  ENTER_CONTEXT();
  CUmodule module;
  TRY(library_module(context, library, &module));
  return find_global(module, name, address, size);
}

CUresult cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
  return cuLibraryGetGlobal(address, size, library, name);
}

CUresult cuFuncLoad(CUfunction function) {
  ENTER();
  REQUIRE(is_a(FUNCTION, function), INVALID_HANDLE);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  ENTER();
  REQUIRE(value, INVALID_VALUE);
  REQUIRE(is_a(FUNCTION, function), INVALID_HANDLE);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, NOT_SUPPORTED);
  *value = (int)MIN(function->entry.stack_size, INT32_MAX);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetBlockShape(CUfunction function, int x, int y, int z) {
  ENTER();
  REQUIRE(is_a(FUNCTION, function), INVALID_HANDLE);
  memcpy(function->block, (int[]){x, y, z}, sizeof function->block);
  return CUDA_SUCCESS;
}

CUresult cuParamSetv(CUfunction function, int offset, void *bytes, unsigned count) {
  ENTER();
  REQUIRE(is_a(FUNCTION, function), INVALID_HANDLE);
  REQUIRE(bytes && offset >= 0 && (size_t)offset + count <= sizeof function->arguments, INVALID_VALUE);
  memcpy(function->arguments + offset, bytes, count);
  return CUDA_SUCCESS;
}

CUresult cuParamSetSize(CUfunction function, UNUSED unsigned count) { return cuFuncLoad(function); }

CUresult cuLaunchGridAsync(CUfunction function, int x, int y, CUstream stream) {
  TRY(cuFuncLoad(function));
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, function->arguments, CU_LAUNCH_PARAM_END};
  const unsigned *block = function->block;
  return cuLaunchKernel(function, (unsigned)x, (unsigned)y, 1, block[0], block[1], block[2], 0, stream, NULL, extra);
}

CUresult cuKernelGetFunction(CUfunction *result, CUkernel handle) {
  ENTER_CONTEXT();
  CUfunction kernel = (CUfunction)handle;
  CUmodule module;
  REQUIRE(is_a(KERNEL, kernel), INVALID_HANDLE);
  // NVIDIA does not say that a capture allows a load outside a launch, so nothing may rely on it.
  TRY(capture_check_unsafe_call());
  TRY(library_module(context, kernel->owner, &module));
  return find_function(FUNCTION, &module->object, module->text, kernel->name, result);
}
