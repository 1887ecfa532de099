// out = values * factor as bf16, for weights and pixels. Each of `count` threads does eight values.
// Defined by the host: T, the type of the values, which is float or u8.

#include "common.cuh"

struct __align__(sizeof(T) == 1 ? 8 : 16) EightValues {
    T values[8];
};

extern "C" __global__ void to_bfloat16(const T* values, Bf16x8* out, float factor, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const EightValues eight = ((const EightValues*)values)[index];
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; i++) scaled[i] = eight.values[i] * factor;
    store(out + index, scaled);
}
