// The geometry of minidl/ops/window.py, walked both ways.
//
// A pixel is a place in the input, and a position is a place of the window, which is a pixel of the output. Both are
// numbered through the whole batch. A kernel offset is a place in the window: r * kernel_w + s for row r and column s.

#include "common.cuh"

struct Window {
    int height, width;  // of the input
    int kernel_h, kernel_w;
    int stride_h, stride_w;
    int top, left;   // the padding before the first pixel
    int rows, cols;  // of the output

    // The pixel under row r and column s of the window at a position, or -1 if that is padding.
    __device__ int pixel_under(int position, int r, int s) const {
        const int image = position / cols / rows;
        const int h = position / cols % rows * stride_h - top + r;
        const int w = position % cols * stride_w - left + s;
        const bool inside = h >= 0 && h < height && w >= 0 && w < width;
        return inside ? (image * height + h) * width + w : -1;
    }

    // Calls visit(offset, pixel) for the pixels that a position covers, in reading order.
    template <class Visit>
    __device__ void each_pixel(int position, Visit visit) const {
        const int image = position / cols / rows;
        const int h = position / cols % rows * stride_h - top;  // the window's corner
        const int w = position % cols * stride_w - left;
        for (int r = max(-h, 0); r < min(kernel_h, height - h); r++) {
            for (int s = max(-w, 0); s < min(kernel_w, width - w); s++) {
                visit(r * kernel_w + s, (image * height + h + r) * width + w + s);
            }
        }
    }

    // Calls visit(offset, position) for the positions that cover a pixel. Gradients gather so, and need no atomics.
    template <class Visit>
    __device__ void each_position(int pixel, Visit visit) const {
        const int image = pixel / width / height;
        const int h = pixel / width % height + top;  // in the padded input
        const int w = pixel % width + left;
        for (int row = min(h / stride_h, rows - 1); row >= 0 && h - row * stride_h < kernel_h; row--) {
            for (int col = min(w / stride_w, cols - 1); col >= 0 && w - col * stride_w < kernel_w; col--) {
                const int r = h - row * stride_h;
                const int s = w - col * stride_w;
                visit(r * kernel_w + s, (image * rows + row) * cols + col);
            }
        }
    }
};
