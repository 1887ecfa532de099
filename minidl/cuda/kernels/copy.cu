// Copies several blocks of memory in one launch. blockIdx.y says which, and the threads along x share its bytes.
// Defined by the host: MAX_COPIES.

#include "common.cuh"

// Both addresses are multiples of 16.
struct Copy {
    u8* target;
    const u8* source;
    u64 bytes;
};

struct Copies {
    Copy each[MAX_COPIES];
};

extern "C" __global__ void copy_all(const __grid_constant__ Copies copies) {
    const Copy own = copies.each[blockIdx.y];
    const u64 vectors = own.bytes / sizeof(uint4);
    for (u64 i = thread_index(); i < vectors; i += gridDim.x * blockDim.x) {
        ((uint4*)own.target)[i] = ((const uint4*)own.source)[i];
    }
    const u64 left_over = vectors * sizeof(uint4) + thread_index();
    if (left_over < own.bytes) own.target[left_over] = own.source[left_over];
}
