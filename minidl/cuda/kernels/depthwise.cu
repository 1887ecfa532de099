// Depthwise convolution. Each channel has its own filter, so there is no matrix product, only a loop over the window.
//
//   x          [pixels, packs_per_pixel]
//   weight     [kernel offsets, packs_per_pixel], of the same type as the images
//   out, grad  [positions, packs_per_pixel]

#include "window.cuh"
#include "columns.cuh"

// total[i] += values[i] * weights[i] for each channel of a pack.
__device__ inline void add_products(float* total, PACK values, PACK weights) {
    EACH_CHANNEL(i) total[i] += item(values, i) * item(weights, i);
}

// One thread for each of the `count` packs of `out`.
extern "C" __global__ void depthwise(const PACK* x, const PACK* weight, PACK* out, const Window window,
                                     int packs_per_pixel, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int column = index % packs_per_pixel;
    float total[WIDTH] = {};
    window.each_pixel(index / packs_per_pixel, [&](int offset, int pixel) {
        add_products(total, x[pixel * packs_per_pixel + column], weight[offset * packs_per_pixel + column]);
    });
    store(out + index, total);
}

// One thread for each of the `count` packs of `x_grad`, which it overwrites.
extern "C" __global__ void depthwise_input_grad(const PACK* grad, const PACK* weight, PACK* x_grad, const Window window,
                                                int packs_per_pixel, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int column = index % packs_per_pixel;
    float total[WIDTH] = {};
    window.each_position(index / packs_per_pixel, [&](int offset, int position) {
        add_products(total, grad[position * packs_per_pixel + column], weight[offset * packs_per_pixel + column]);
    });
    store(x_grad + index, total);
}

// Adds to `total`, which is [kernel offsets, channels]. The layout is that of columns.cuh over the `pixels` of `grad`,
// with the kernel offsets along blockIdx.z.
extern "C" __global__ void depthwise_weight_grad(const PACK* x, const PACK* grad, float* total, const Window window,
                                                 int packs_per_pixel, int pixels) {
    const int column = own_column();
    const int offset = blockIdx.z;
    const int first = blockIdx.x * blockDim.y + threadIdx.y;
    float sum[WIDTH] = {};
    for (int position = first; position < pixels && column < packs_per_pixel; position += gridDim.x * blockDim.y) {
        const int pixel = window.pixel_under(position, offset / window.kernel_w, offset % window.kernel_w);
        if (pixel < 0) continue;
        add_products(sum, x[pixel * packs_per_pixel + column], grad[position * packs_per_pixel + column]);
    }
    add_down_block(sum, total + offset * packs_per_pixel * WIDTH, packs_per_pixel);
}
