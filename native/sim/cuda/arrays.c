// Arrays take memory, but nothing reads or writes them here.
#include "driver.h"

#define LARGEST_SIDE 131072
#define ROW_ALIGNMENT 64

struct CUarray_st {
  struct object object;
  CUDA_ARRAY3D_DESCRIPTOR shape;
  // None for a sparse array or one whose mapping is deferred.
  struct buffer *buffer;
};

static uint64_t channel_size(CUarray_format format) {
  switch (format) {
  case CU_AD_FORMAT_UNSIGNED_INT8:
  case CU_AD_FORMAT_SIGNED_INT8: return 1;
  case CU_AD_FORMAT_UNSIGNED_INT16:
  case CU_AD_FORMAT_SIGNED_INT16:
  case CU_AD_FORMAT_HALF: return 2;
  case CU_AD_FORMAT_UNSIGNED_INT32:
  case CU_AD_FORMAT_SIGNED_INT32:
  case CU_AD_FORMAT_FLOAT: return 4;
  default: return 0;
  }
}

static uint64_t size_of(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
  bool has_layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
  uint64_t size = 0, element = channel_size(shape->Format) * shape->NumChannels;
  for (unsigned level = 0; level < levels; level++) {
    uint64_t width = MAX(shape->Width >> level, 1), height = MAX(shape->Height >> level, 1);
    uint64_t depth = MAX(has_layers ? shape->Depth : shape->Depth >> level, 1);
    size += round_up(width * element, ROW_ALIGNMENT) * height * depth;
    if (width == 1 && height == 1 && (has_layers || depth == 1)) break;
  }
  return size;
}

static CUresult create(enum kind kind, CUarray *result, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
  ENTER_CONTEXT();
  REQUIRE(result && shape && shape->Width && channel_size(shape->Format), INVALID_VALUE);
  REQUIRE(shape->NumChannels == 1 || shape->NumChannels == 2 || shape->NumChannels == 4, INVALID_VALUE);
  REQUIRE(MAX(shape->Width, MAX(shape->Height, shape->Depth)) <= LARGEST_SIDE, INVALID_VALUE);
  TRY(capture_check_unsafe_call());
  struct buffer *buffer = NULL;
  if (!(shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)))
    TRY(memory_allocate(context, size_of(shape, levels), &buffer));
  CUarray array = *result = object_new(kind, sizeof *array, context);
  array->shape = *shape;
  array->buffer = buffer;
  return CUDA_SUCCESS;
}

static CUresult destroy(enum kind kind, CUarray array) {
  ENTER();
  REQUIRE(is_a(kind, array), INVALID_HANDLE);
  if (array->buffer) memory_free(array->buffer);
  object_free(array);
  return CUDA_SUCCESS;
}

// Their buffers go with the context's others.
void arrays_destroy_all(CUcontext context) {
  EACH(CUarray, array, ARRAY) if (array->object.context == context) object_free(array);
  EACH(CUarray, array, MIPMAP) if (array->object.context == context) object_free(array);
}

CUresult cuArray3DCreate_v2(CUarray *result, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
  return create(ARRAY, result, shape, 1);
}

CUresult cuArrayCreate_v2(CUarray *result, const CUDA_ARRAY_DESCRIPTOR *flat) {
  REQUIRE(flat, INVALID_VALUE);
  CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
  return create(ARRAY, result, &shape, 1);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *result, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
  CUarray array;
  REQUIRE(result, INVALID_VALUE);
  TRY(create(MIPMAP, &array, shape, MAX(levels, 1)));
  *result = (CUmipmappedArray)array;
  return CUDA_SUCCESS;
}

CUresult cuArrayDestroy(CUarray array) { return destroy(ARRAY, array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return destroy(MIPMAP, (CUarray)array); }

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *shape, CUarray array) {
  ENTER();
  REQUIRE(shape, INVALID_VALUE);
  REQUIRE(is_a(ARRAY, array), INVALID_HANDLE);
  *shape = array->shape;
  return CUDA_SUCCESS;
}
