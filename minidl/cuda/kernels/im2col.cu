// im2col copies what the window sees at each position into one row of a matrix. A convolution is then that matrix times
// the weights. col2im is its gradient.
//
//   x        [batch, height, width, CHANNELS]
//   patches  [batch * rows * cols, pitch]: a row is [kernel_h, KERNEL_W, CHANNELS], and then zeros up to `pitch`
//
// Defined by the host: T, the type of an element; and CHANNELS and KERNEL_W, as constants so that dividing is cheap.

#include "window.cuh"

// The element of the patch matrix in the row of this position.
__device__ T patch_element(const T* x, const Window& window, int position, int column) {
    const int channel = column % CHANNELS;
    const int s = column / CHANNELS % KERNEL_W;
    const int r = column / CHANNELS / KERNEL_W;
    const int pixel = window.pixel_under(position, r, s);
    const bool is_padding = pixel < 0 || r >= window.kernel_h;  // round the image, or at the end of the row
    return is_padding ? T(0.0f) : x[pixel * CHANNELS + channel];
}

// The plain version: one thread for each of the `count` elements. Neighbouring threads take neighbouring channels, so
// a warp's reads and writes each fall together in memory.
extern "C" __global__ void im2col(const T* x, T* patches, const Window window, int pitch, int count) {
    const int index = thread_index();
    if (index >= count) return;
    patches[index] = patch_element(x, window, index / pitch, index % pitch);
}

constexpr int VECTOR_LENGTH = 16 / sizeof(T);

struct __align__(16) Vector {
    T elements[VECTOR_LENGTH];
};

// The same, for a pitch of whole vectors. Each of `count` threads writes 16 bytes with one store, and works out its
// position only once for them.
extern "C" __global__ void im2col_vectorized(const T* x, T* patches, const Window window, int pitch, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int vectors_per_row = pitch / VECTOR_LENGTH;
    const int position = index / vectors_per_row;
    const int first_column = index % vectors_per_row * VECTOR_LENGTH;
    Vector vector;
#pragma unroll
    for (int i = 0; i < VECTOR_LENGTH; i++) vector.elements[i] = patch_element(x, window, position, first_column + i);
    ((Vector*)patches)[index] = vector;
}

// One thread for each of the `count` elements of x, which adds up the copies that im2col made of it.
extern "C" __global__ void col2im(const T* patches, T* x, const Window window, int pitch, int count) {
    const int index = thread_index();
    if (index >= count) return;
    const int pixel = index / CHANNELS;
    const int channel = index % CHANNELS;
    decltype(patches[0] + 0.0f) total = 0;  // a double for doubles, and otherwise a float
    window.each_position(
        pixel, [&](int offset, int position) { total += patches[position * pitch + offset * CHANNELS + channel]; });
    x[index] = total;
}
