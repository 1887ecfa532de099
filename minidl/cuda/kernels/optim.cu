// The updates of minidl/optim on flat float32 buffers, each in one pass. Each of `count` threads does four values.
// Whatever changes from step to step is read through a pointer, so that a captured graph follows it.

#include "common.cuh"

// Moved by one 16-byte load or store.
struct __align__(16) Floatx4 {
    float values[4];
    __device__ float& operator[](int i) { return values[i]; }
};

// Where the new weights also go as bf16, for the next forward pass. `rounded` may be null.
__device__ inline void store_rounded(bf16* rounded, int index, Floatx4 w) {
    if (rounded) ((u64*)rounded)[index] = pack(w[0], w[1]) | (u64)pack(w[2], w[3]) << 32;
}

// 1 - beta^steps, from the logarithm of beta. In floats, the subtraction itself would lose most of the digits.
__device__ inline float bias_correction(float log_beta, float steps) { return -expm1f(steps * log_beta); }

// The host works out 1 - beta and log(beta) in doubles. The gains are for a momentum that agrees with its gradient, and
// for one that does not. Both are 1 unless the rule is cautious.
extern "C" __global__ void adam_update(Floatx4* weight, Floatx4* grad, Floatx4* exp_avg, Floatx4* exp_avg_sq,
                                       const float* lr, const float* grad_scale, const i64* steps,
                                       float one_minus_beta1, float one_minus_beta2, float log_beta1, float log_beta2,
                                       float eps, float l2_penalty, float decoupled_decay, float agreeing_gain,
                                       float opposing_gain, int zero_grad, bf16* rounded, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const float step_size = *lr / bias_correction(log_beta1, *steps);
    const float inverse_correction2 = 1 / bias_correction(log_beta2, *steps);
    const float shrinkage = 1 - *lr * decoupled_decay;

    Floatx4 w = weight[index];
    Floatx4 g = grad[index];
    Floatx4 m = exp_avg[index];
    Floatx4 v = exp_avg_sq[index];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        g[i] = g[i] * *grad_scale + l2_penalty * w[i];
        m[i] += one_minus_beta1 * (g[i] - m[i]);
        v[i] += one_minus_beta2 * (g[i] * g[i] - v[i]);
        const float denom = sqrtf(v[i] * inverse_correction2) + eps;
        const float gain = m[i] * g[i] > 0 ? agreeing_gain : opposing_gain;
        w[i] = w[i] * shrinkage - gain * step_size * m[i] / denom;
    }
    weight[index] = w;
    store_rounded(rounded, index, w);
    exp_avg[index] = m;
    exp_avg_sq[index] = v;
    if (zero_grad) grad[index] = {};
}

extern "C" __global__ void sgd_update(Floatx4* weight, Floatx4* grad, Floatx4* velocity, const float* lr,
                                      const float* grad_scale, float momentum, float weight_decay, int nesterov,
                                      int zero_grad, bf16* rounded, int count) {
    const int index = thread_index();
    if (index >= count) return;
    Floatx4 w = weight[index];
    Floatx4 g = grad[index];
    Floatx4 v = velocity[index];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        g[i] = g[i] * *grad_scale + weight_decay * w[i];
        v[i] = momentum * v[i] + g[i];
        w[i] -= *lr * (nesterov ? g[i] + momentum * v[i] : v[i]);
    }
    weight[index] = w;
    store_rounded(rounded, index, w);
    velocity[index] = v;
    if (zero_grad) grad[index] = {};
}

// One step of an exponential moving average.
extern "C" __global__ void move_toward(Floatx4* average, const Floatx4* value, const float* rate, int count) {
    const int index = thread_index();
    if (index >= count) return;
    Floatx4 a = average[index];
    Floatx4 v = value[index];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] += *rate * (v[i] - a[i]);
    average[index] = a;
}

// Each warp's sum of squares, for any number of threads. There are no atomics, because every process of a job must get
// the very same number.
extern "C" __global__ void squared_norm(const Floatx4* values, float* warp_sums, int count) {
    float sum = 0;
    for (int index = thread_index(); index < count; index += gridDim.x * blockDim.x) {
        Floatx4 v = values[index];
        sum += v[0] * v[0] + v[1] * v[1] + v[2] * v[2] + v[3] * v[3];
    }
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane_id() == 0) warp_sums[thread_index() / WARP_SIZE] = sum;
}
