// Batch norm fused with what follows it, as in minidl/fused/epilogue.py:
//
//   z   = y * scale + shift                        where scale = gamma * rstd and shift = beta - mean * scale
//   out = activation(max_pool(z)) + residual
//
// Backward takes two passes, because each element's gradient depends on sums over all the pixels of its channel:
//
//   dz     = grad * activation'(z), at the pool's maximum and zero elsewhere
//   dbeta  = sum(dz)
//   dgamma = sum(dz * (y - mean) * rstd)
//   dy     = scale * (dz - dbeta / n - (y - mean) * rstd * dgamma / n)       for n values in a channel
//
// The first pass is often not here: the GEMM that makes `grad` takes the sums in its epilogue. For that, a pool leaves
// the y that won each window. Neither z nor its place is stored: working them out again costs less than reading them.
// All kernels have the layout of columns.cuh, over the `pixels` of the output, which has `cols` in a row.
// Defined by the host, besides those of the headers: POOL_AREA, which is 4 with a 2x2 max pool and 1 without.

#include "common.cuh"
#include "activation.cuh"
#include "columns.cuh"
#include "norm_stats.cuh"

constexpr int UNROLL = 4 / POOL_AREA;  // so that four independent loads of y are in flight

// This thread's channels of an array with a value for each channel, held in registers.
struct PerChannel {
    float values[WIDTH];

    // The array starts at the channels of `first_column`.
    __device__ PerChannel(const float* array, int packs_per_pixel, int first_column = 0) {
        const int column = min(own_column(), packs_per_pixel - 1);  // threads past the last column must read something
        EACH_CHANNEL(i) values[i] = array[(column - first_column) * WIDTH + i];
    }
    __device__ float operator[](int i) const { return values[i]; }
};

struct Maximum {
    int offset;  // in the pool's window
    float y;
    float z;
};

// Of channel i in the pool's window, the first pixel whose z is largest. The scale may be negative, so y can't decide.
__device__ inline Maximum pool_maximum(const PACK* window, int i, float scale, float shift) {
    Maximum best = {0, item(window[0], i), item(window[0], i) * scale + shift};
#pragma unroll
    for (int offset = 1; offset < POOL_AREA; offset++) {
        const float y = item(window[offset], i);
        const float z = y * scale + shift;
        if (z > best.z) best = {offset, y, z};
    }
    return best;
}

// The pixel of y at one offset of an output pixel's window.
__device__ inline int source_pixel(int pixel, int offset, int cols) {
    if (POOL_AREA == 1) return pixel;
    const int row = pixel / cols * 2 + offset / 2;
    const int col = pixel % cols * 2 + offset % 2;
    return row * 2 * cols + col;
}

// Going last to first starts on what the previous kernel touched last, which is still in the L2 cache.
enum Direction { FIRST_TO_LAST, LAST_TO_FIRST };

// Calls body(pixel, its window of y, its pack of `other`) for this thread's pixels. A null `other` gives zeros.
template <Direction direction, class Body>
__device__ void sweep(const PACK* y, const PACK* other, Pitch other_pitch, int packs_per_pixel, int pixels, int cols,
                      Body body) {
    const int column = own_column();
    const int pixels_per_turn = blockDim.y * UNROLL;
    const int turns = ceil_div(pixels, pixels_per_turn);
    for (int turn = blockIdx.x; turn < turns && column < packs_per_pixel; turn += gridDim.x) {
        const int first = (direction == LAST_TO_FIRST ? turns - 1 - turn : turn) * pixels_per_turn + threadIdx.y;
        // All the loads come first, so that they wait for memory together.
        PACK windows[UNROLL][POOL_AREA];
        PACK others[UNROLL] = {};
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const int pixel = first + u * blockDim.y;
            if (pixel >= pixels) continue;
#pragma unroll
            for (int offset = 0; offset < POOL_AREA; offset++) {
                windows[u][offset] = y[source_pixel(pixel, offset, cols) * packs_per_pixel + column];
            }
            if (other) others[u] = other[pixel * other_pitch + column];
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const int pixel = first + u * blockDim.y;
            if (pixel < pixels) body(pixel, windows[u], others[u]);
        }
    }
}

// The forward pass over this thread's pixels. It overwrites `out` and `winners`. That and `residual` may be null.
__device__ void forward(const PACK* y, const PACK* residual, Pitch residual_pitch, PACK* out, Pitch out_pitch,
                        PACK* winners, const PerChannel& scale, const PerChannel& shift, int packs_per_pixel,
                        int pixels, int cols) {
    auto finish = [&](int pixel, const PACK* window, PACK skipped) {
        float result[WIDTH];
        float winner[WIDTH];
        EACH_CHANNEL(i) {
            const Maximum best = pool_maximum(window, i, scale[i], shift[i]);
            result[i] = ACTIVATION(best.z).value + item(skipped, i);
            winner[i] = best.y;
        }
        store(out + pixel * out_pitch + own_column(), result);
        if (POOL_AREA > 1 && winners) store(winners + pixel * packs_per_pixel + own_column(), winner);
    };
    sweep<LAST_TO_FIRST>(y, residual, residual_pitch, packs_per_pixel, pixels, cols, finish);
}

// Forward, with a scale and a shift that are known.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM)
    apply_epilogue(const PACK* y, const PACK* residual, Pitch residual_pitch, PACK* out, Pitch out_pitch,
                   const float* scales, const float* shifts, int packs_per_pixel, int pixels, int cols) {
    const PerChannel scale(scales, packs_per_pixel);
    const PerChannel shift(shifts, packs_per_pixel);
    forward(y, residual, residual_pitch, out, out_pitch, nullptr, scale, shift, packs_per_pixel, pixels, cols);
}

// Forward in training. Each block works out the statistics of its own channels from the batch's `moments`, which costs
// less than a launch before this one. The first row of blocks also writes `stats` and moves the running statistics.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM)
    normalize_batch(const PACK* y, const PACK* residual, Pitch residual_pitch, PACK* out, Pitch out_pitch,
                    PACK* winners, const float* gamma, const float* beta, float* running_mean, float* running_var,
                    const double* moments, float* stats, int count, double inverse_count, float momentum, float eps,
                    int packs_per_pixel, int pixels, int cols) {
    __shared__ float scales[MAX_THREADS * WIDTH];
    __shared__ float shifts[MAX_THREADS * WIDTH];
    const int channels = packs_per_pixel * WIDTH;
    const int first_column = blockIdx.y * blockDim.x;
    each_channel_of_block(packs_per_pixel, [&](int within_block, int c) {
        const ChannelStats batch = batch_stats(moments, channels, c, inverse_count, gamma[c], beta[c], eps);
        scales[within_block] = batch.scale;
        shifts[within_block] = batch.shift;
        if (blockIdx.x == 0) {
            store_stats(batch, stats, channels, c);
            update_running(batch, running_mean, running_var, c, count, momentum);
        }
    });
    __syncthreads();
    const PerChannel scale(scales, packs_per_pixel, first_column);
    const PerChannel shift(shifts, packs_per_pixel, first_column);
    forward(y, residual, residual_pitch, out, out_pitch, winners, scale, shift, packs_per_pixel, pixels, cols);
}

// The first pass of backward. `sums` is [2, channels], and gets the sums of dz and of dz * (y - mean) added to it.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM)
    epilogue_sums(const PACK* y, const PACK* grad, Pitch grad_pitch, double* sums, const float* means,
                  const float* scales, const float* shifts, int packs_per_pixel, int pixels, int cols) {
    const PerChannel mean(means, packs_per_pixel);
    const PerChannel scale(scales, packs_per_pixel);
    const PerChannel shift(shifts, packs_per_pixel);
    float plain[WIDTH] = {};
    float weighted[WIDTH] = {};
    sweep<LAST_TO_FIRST>(y, grad, grad_pitch, packs_per_pixel, pixels, cols, [&](int, const PACK* window, PACK grads) {
        EACH_CHANNEL(i) {
            const Maximum best = pool_maximum(window, i, scale[i], shift[i]);
            const float dz = item(grads, i) * ACTIVATION(best.z).derivative;
            plain[i] += dz;
            weighted[i] += dz * (best.y - mean[i]);
        }
    });
    add_down_block(plain, sums, packs_per_pixel);
    add_down_block(weighted, sums + packs_per_pixel * WIDTH, packs_per_pixel);
}

// The second pass. It overwrites `y_grad`, `gamma_grad` and `beta_grad`. The last two are also added to `gamma_total`
// and `beta_total`, where those are given. Without `batch_statistics`, the mean and the variance count as constants.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM)
    epilogue_grad(const PACK* y, const PACK* grad, Pitch grad_pitch, const double* sums, PACK* y_grad,
                  float* gamma_grad, float* beta_grad, const float* means, const float* rstds, const float* scales,
                  const float* shifts, float* gamma_total, float* beta_total, int batch_statistics, int packs_per_pixel,
                  int pixels, int cols) {
    // With its constants gathered, dy = scale * dz + slope * y + intercept. The block works them out once.
    __shared__ float own_scales[MAX_THREADS * WIDTH];
    __shared__ float own_shifts[MAX_THREADS * WIDTH];
    __shared__ float slopes[MAX_THREADS * WIDTH];
    __shared__ float intercepts[MAX_THREADS * WIDTH];
    each_channel_of_block(packs_per_pixel, [&](int within_block, int c) {
        const float rstd = rstds[c];
        const float scale = scales[c];
        const float dbeta = sums[c];
        const float dgamma = float(sums[packs_per_pixel * WIDTH + c]) * rstd;
        const float factor = -scale / pixels / POOL_AREA;
        const float slope = factor * rstd * dgamma;
        own_scales[within_block] = scale;
        own_shifts[within_block] = shifts[c];
        slopes[within_block] = slope;
        intercepts[within_block] = factor * dbeta - slope * means[c];
        if (blockIdx.x == 0) {
            gamma_grad[c] = dgamma;
            beta_grad[c] = dbeta;
            if (gamma_total) gamma_total[c] += dgamma;
            if (beta_total) beta_total[c] += dbeta;
        }
    });
    __syncthreads();
    const int first_column = blockIdx.y * blockDim.x;
    const PerChannel scale(own_scales, packs_per_pixel, first_column);
    const PerChannel shift(own_shifts, packs_per_pixel, first_column);
    const PerChannel slope(slopes, packs_per_pixel, first_column);
    const PerChannel intercept(intercepts, packs_per_pixel, first_column);

    auto finish = [&](int pixel, const PACK* window, PACK grads) {
        float dy[POOL_AREA][WIDTH];
        EACH_CHANNEL(i) {
            const Maximum best = pool_maximum(window, i, scale[i], shift[i]);
            const float scaled_dz = scale[i] * item(grads, i) * ACTIVATION(best.z).derivative;
#pragma unroll
            for (int offset = 0; offset < POOL_AREA; offset++) {
                // A frozen norm's gradient must not depend on y, even an infinite one.
                const float through_statistics =
                    batch_statistics ? slope[i] * item(window[offset], i) + intercept[i] : 0;
                dy[offset][i] = (offset == best.offset ? scaled_dz : 0) + through_statistics;
            }
        }
#pragma unroll
        for (int offset = 0; offset < POOL_AREA; offset++) {
            store(y_grad + source_pixel(pixel, offset, cols) * packs_per_pixel + own_column(), dy[offset]);
        }
    };
    sweep<FIRST_TO_LAST>(y, grad, grad_pitch, packs_per_pixel, pixels, cols, finish);
}

// Adds each channel's sum and sum of squares to `moments`, which is [2, channels]. Consumer GPUs are slow at doubles,
// so a thread adds in floats. It measures from its first value, so that a large mean can't swamp the variance.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM)
    channel_moments(const PACK* y, double* moments, int packs_per_pixel, int pixels) {
    float origin[WIDTH] = {};
    float distances[WIDTH] = {};
    float squared_distances[WIDTH] = {};
    int count = 0;
    sweep<FIRST_TO_LAST>(y, nullptr, 0, packs_per_pixel, pixels, 1, [&](int, const PACK* window, PACK) {
        EACH_CHANNEL(i) {
            if (count == 0) origin[i] = item(window[0], i);
            const float distance = item(window[0], i) - origin[i];
            distances[i] += distance;
            squared_distances[i] += distance * distance;
        }
        count++;
    });
    double sum[WIDTH];
    double sum_of_squares[WIDTH];
    EACH_CHANNEL(i) {
        sum[i] = (double)origin[i] * count + distances[i];
        sum_of_squares[i] = squared_distances[i] + origin[i] * (sum[i] + distances[i]);
    }
    add_down_block(sum, moments, packs_per_pixel);
    add_down_block(sum_of_squares, moments + packs_per_pixel * WIDTH, packs_per_pixel);
}
