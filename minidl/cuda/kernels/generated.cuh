// What the kernels of minidl/cuda/fusion call, besides C's own operators and functions.

#include "common.cuh"

// Rounded on its own, and never fused with a sum. Two kernels may compute the same value, and then compare it.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double product(double a, double b) { return __dmul_rn(a, b); }

// A NaN on either side wins, as in NumPy.
template <class T>
__device__ T maximum(T a, T b) {
    return a > b || a != a ? a : b;
}
template <class T>
__device__ T minimum(T a, T b) {
    return a < b || a != a ? a : b;
}

// Python's % and //, which round down where C rounds toward zero. A divisor of 0 gives 0, as in NumPy.
__device__ inline i64 floor_remainder(i64 a, i64 b) { return b == 0 ? 0 : (a % b + b) % b; }
__device__ inline i64 floor_quotient(i64 a, i64 b) { return b == 0 ? 0 : (a - floor_remainder(a, b)) / b; }
