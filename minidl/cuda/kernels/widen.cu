// The weights of a convolution on wide pixels, each of which is `group` neighbours in a row, and their gradient.
//
//   true weights  [kernel_h, kernel_w, channels, filters]
//   wide weights  [kernel_h, row_length, group, filters]
//
// `row_length` runs through the channels of each true pixel under one row of the wide window. `group` is an output
// pixel within its wide one.

#include "common.cuh"

struct Widening {
    int group;
    int stride;
    int shift;  // the padding that a whole number of wide pixels has beyond the true one
    int kernel_w, row_length;
    int channels, filters;

    // Of the pixels under the wide window, the one that column s of the kernel meets for an output pixel of the group.
    __device__ int input_pixel(int output_pixel, int s) const { return stride * output_pixel + s + shift; }
};

// One thread for each of the `count` wide weights. Those whose two pixels don't meet are zero.
extern "C" __global__ void widen(const bf16* weight, bf16* wide, const Widening w, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int filter = index % w.filters;
    const int output_pixel = index / w.filters % w.group;
    const int row = index / w.filters / w.group;
    const int channel = row % w.row_length % w.channels;
    const int input_pixel = row % w.row_length / w.channels;
    const int r = row / w.row_length;
    const int s = input_pixel - w.input_pixel(output_pixel, 0);
    const bool meets = s >= 0 && s < w.kernel_w;
    wide[index] = meets ? weight[((r * w.kernel_w + s) * w.channels + channel) * w.filters + filter] : bf16(0.0f);
}

// One thread for each of the `count` true weights. It adds to `total` the gradients of its copies, one for each output
// pixel of the group.
extern "C" __global__ void add_narrowed(const float* wide, float* total, const Widening w, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int filter = index % w.filters;
    const int channel = index / w.filters % w.channels;
    const int s = index / w.filters / w.channels % w.kernel_w;
    const int r = index / w.filters / w.channels / w.kernel_w;
    float sum = 0;
    for (int output_pixel = 0; output_pixel < w.group; output_pixel++) {
        const int row = r * w.row_length + w.input_pixel(output_pixel, s) * w.channels + channel;
        sum += wide[(row * w.group + output_pixel) * w.filters + filter];
    }
    total[index] += sum;
}
