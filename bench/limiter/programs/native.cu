// A statically linked program. It launches in every way that CUDA offers, on memory from a pool that
// grows as llama.cpp's does: create, map, release the handle, keep using it.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(call) \
    if (int status = (call)) printf("%s: %d\n", #call, status), exit(1)
#define DRIVER(name) \
    decltype(&name) name##_; \
    CHECK(cudaGetDriverEntryPointByVersion(#name, (void **)&name##_, 12000, cudaEnableDefault))

__global__ void stir(unsigned *values) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    values[index] = values[index] * 31 + index;
}

int main() {
    const size_t piece = 64 << 20, pieces = 16;
    CHECK(cudaFree(nullptr));
    DRIVER(cuMemAddressReserve); DRIVER(cuMemCreate); DRIVER(cuMemMap); DRIVER(cuMemRelease); DRIVER(cuMemSetAccess);
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr pool;
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemAddressReserve_(&pool, piece * pieces, 0, 0, 0));
    for (size_t i = 0; i < pieces; i++) {
        CHECK(cuMemCreate_(&handle, piece, &properties, 0));
        CHECK(cuMemMap_(pool + i * piece, piece, 0, handle, 0));
        CHECK(cuMemRelease_(handle));
        CHECK(cuMemSetAccess_(pool + i * piece, piece, &access, 1));
    }
    // Host memory, and more of it than the share would allow on the card.
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    printf("host-located %s, ", cuMemCreate_(&handle, 48 * piece, &properties, 0) ? "REFUSED" : "given");

    unsigned *values = (unsigned *)(pool + (pieces - 1) * piece), last;
    void *arguments[] = {&values};
    cudaLaunchConfig_t config = {64, 256, 0, cudaStreamPerThread};
    CHECK(cudaMemset(values, 1, piece));
    for (int round = 0; round < 1000; round++) {
        stir<<<64, 256>>>(values);
        CHECK(cudaLaunchKernelEx(&config, stir, values));
        CHECK(cudaLaunchCooperativeKernel((void *)stir, 64, 256, arguments));
    }
    CHECK(cudaMemcpy(&last, values + 64 * 256 - 1, sizeof last, cudaMemcpyDeviceToHost));
    printf("%u\n", last);
}
