// Max pooling and upsampling, and their gradients. Images are [pixels, packs_per_pixel]. Each kernel has a thread for
// each of `count` packs, and overwrites its output.

#include "window.cuh"

constexpr int WIDTH = channels_in<PACK>;

// Each position's maximum goes to `out`, and the kernel offset that held it to `argmax`. Either may be null.
// The first of equals wins. So does a NaN, so that it is seen.
extern "C" __global__ void window_max(const PACK* x, Pitch x_pitch, PACK* out, u8* argmax, const Window window,
                                      int packs_per_pixel, int count) {
    const int index = thread_index();
    if (index >= count) return;
    float largest[WIDTH];
    int largest_at[WIDTH] = {};
    EACH_CHANNEL(i) largest[i] = __uint_as_float(0xFF800000);  // minus infinity
    window.each_pixel(index / packs_per_pixel, [&](int offset, int pixel) {
        const PACK values = x[pixel * x_pitch + index % packs_per_pixel];
        EACH_CHANNEL(i) {
            const float value = item(values, i);
            if (value > largest[i] || value != value) {
                largest[i] = value;
                largest_at[i] = offset;
            }
        }
    });
    if (out) store(out + index, largest);
    if (argmax) {
        EACH_CHANNEL(i) argmax[index * WIDTH + i] = largest_at[i];
    }
}

// Each pixel gathers the gradients of the positions whose maximum it was.
extern "C" __global__ void window_max_grad(const PACK* grad, const u8* argmax, PACK* x_grad, const Window window,
                                           int packs_per_pixel, int count) {
    const int index = thread_index();
    if (index >= count) return;
    float total[WIDTH] = {};
    window.each_position(index / packs_per_pixel, [&](int offset, int position) {
        const int at = position * packs_per_pixel + index % packs_per_pixel;
        const PACK grads = grad[at];
        EACH_CHANNEL(i) {
            if (argmax[at * WIDTH + i] == offset) total[i] += item(grads, i);
        }
    });
    store(x_grad + index, total);
}

// Upsampling: each position's value is copied to all the pixels of its window.
extern "C" __global__ void repeat_pixels(const PACK* x, PACK* out, Pitch out_pitch, const Window window,
                                         int packs_per_pixel, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const PACK values = x[index];
    window.each_pixel(index / packs_per_pixel,
                      [&](int, int pixel) { out[pixel * out_pitch + index % packs_per_pixel] = values; });
}

// The sum over each position's window, which is the gradient of upsampling.
extern "C" __global__ void window_sum(const PACK* x, Pitch x_pitch, PACK* out, const Window window, int packs_per_pixel,
                                      int count) {
    const int index = thread_index();
    if (index >= count) return;
    float total[WIDTH] = {};
    window.each_pixel(index / packs_per_pixel, [&](int, int pixel) {
        const PACK values = x[pixel * x_pitch + index % packs_per_pixel];
        EACH_CHANNEL(i) total[i] += item(values, i);
    });
    store(out + index, total);
}
