// Types that all kernels use. We define bf16 ourselves, so that NVRTC needs no CUDA headers.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef int Pitch;  // of the pointer before it: from one pixel to the next. The launcher fills it in.

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = ~0u;

#include "ptx.cuh"

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int lane_id() { return threadIdx.x % WARP_SIZE; }
__device__ inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A bf16 is the upper half of a float. A u32 holds two, and `pack` makes one.
__device__ inline float low_of(u32 pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

struct bf16 {
    unsigned short bits;
    bf16() = default;
    __device__ bf16(float value) : bits(pack(value, 0)) {}
    __device__ operator float() const { return low_of(bits); }
};

// The widest load or store of one thread: 16 bytes.
struct __align__(16) Bf16x8 {
    u32 pairs[4];
};

// A pack is the neighbouring channels that one thread moves at a time: a Bf16x8 where the channel count allows it, and
// otherwise one value. A kernel that is written on the macro PACK serves both, and always computes in floats.
template <class Pack>
constexpr int channels_in = sizeof(Pack) == sizeof(Bf16x8) ? 8 : 1;

#define EACH_CHANNEL(i) _Pragma("unroll") for (int i = 0; i < channels_in<PACK>; i++)

// Channel i of a pack.
template <class One>
__device__ float item(const One& value, int) {
    return value;
}
__device__ inline float item(const Bf16x8& v, int i) {
    return i % 2 ? high_of(v.pairs[i / 2]) : low_of(v.pairs[i / 2]);
}

// Rounds a float for each channel into a pack.
template <class One>
__device__ void store(One* to, const float* values) {
    *to = values[0];
}
__device__ inline void store(Bf16x8* to, const float* f) {
    *to = {{pack(f[0], f[1]), pack(f[2], f[3]), pack(f[4], f[5]), pack(f[6], f[7])}};
}
