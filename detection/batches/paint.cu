// Paints a batch of canvases from a plan, one thread for each pixel: resize, crop, mirror, mosaic and colour in one
// pass. It filters as Pillow's bilinear resize does: with a triangle one pixel wide, or as wide as the step when
// shrinking.
//
//   images      [rows]                     the address of each image, which is [height, width, 3]
//   placements  [rows]                     a Placement for each
//   first_rows  [canvases + 1]             canvas n has the rows from first_rows[n] up to first_rows[n + 1]
//   colours     [canvases, 3, 3]           the matrix that multiplies each RGB value
//   out         [canvases, height, width, 3]
//
// Defined by the host: GREY, the value where no image lies.

#include "common.cuh"

struct Placement {
    float left, top, right, bottom;  // the pixels of the canvas that the image covers
    float x1, y1, x2, y2;            // the part of the image that shows there
    float width, height;             // of the image
    float flip;
};

// The triangle filter for one output pixel, along one axis of the image.
struct Filter {
    float centre;
    float inverse_radius;
    int first;  // the pixels under it run from `first` up to `end`
    int end;

    __device__ Filter(float start, float step, float offset, int length) {
        const float radius = max(step, 1.0f);
        centre = start + step * offset;
        inverse_radius = 1 / radius;
        first = max(int(centre - radius + 0.5f), 0);
        end = min(int(centre + radius + 0.5f), length);
    }

    __device__ float weight(int pixel) const {
        const float distance = fabsf(pixel + 0.5f - centre);
        return max(1 - distance * inverse_radius, 0.0f);
    }
};

// rgb = the image's colour at the point (x, y) of the canvas.
__device__ void resample(const u8* image, const Placement& place, float x, float y, float* rgb) {
    const float step_x = (place.x2 - place.x1) / (place.right - place.left);
    const float step_y = (place.y2 - place.y1) / (place.bottom - place.top);
    const Filter across(place.x1, step_x, place.flip ? place.right - x : x - place.left, place.width);
    const Filter down(place.y1, step_y, y - place.top, place.height);
    float sums[3] = {};
    float total_weight = 0;
    for (int row = down.first; row < down.end; row++) {
        for (int col = across.first; col < across.end; col++) {
            const float weight = down.weight(row) * across.weight(col);
            const u8* pixel = image + 3 * (row * int(place.width) + col);
            for (int c = 0; c < 3; c++) sums[c] += weight * pixel[c];
            total_weight += weight;
        }
    }
    for (int c = 0; c < 3; c++) rgb[c] = sums[c] / total_weight;
}

extern "C" __global__ void paint(const u64* images, const float* placements, const int* first_rows,
                                 const float* colours, u8* out, int width, int height, int count) {
    const int pixel = thread_index();
    if (pixel >= count) return;
    const int canvas = pixel / width / height;
    const float x = pixel % width + 0.5f;
    const float y = pixel / width % height + 0.5f;

    float rgb[3] = {GREY, GREY, GREY};
    for (int row = first_rows[canvas]; row < first_rows[canvas + 1]; row++) {
        const Placement& place = ((const Placement*)placements)[row];
        const bool covers = x > place.left && x < place.right && y > place.top && y < place.bottom;
        if (covers) resample((const u8*)images[row], place, x, y, rgb);
    }
    for (int c = 0; c < 3; c++) {
        const float* mix = colours + 9 * canvas + 3 * c;
        const float value = mix[0] * rgb[0] + mix[1] * rgb[1] + mix[2] * rgb[2];
        out[3 * pixel + c] = min(max(value + 0.5f, 0.0f), 255.0f);  // rounded to nearest
    }
}
