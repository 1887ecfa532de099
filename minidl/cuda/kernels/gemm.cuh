// Convolution as an implicit GEMM: out[M, N] = A[M, K] @ B[K, N], where A is the patch matrix of im2col. It is never
// stored. Each tile of it is gathered from the images on its way into shared memory.
//
//   pass         M                      N          K                      A               B
//   FORWARD      positions              filters    offsets * channels     patches(x)      weight
//   INPUT_GRAD   pixels of one phase    channels   offsets * filters      patches(grad)   weight, flipped, transposed
//   WEIGHT_GRAD  offsets * channels     filters    positions              patches(x).T    grad
//
// Images are bf16 NHWC, weights bf16 HWIO, and accumulators float32. A bf16 output is overwritten. The weights'
// gradient is float32 and is added to, so that several blocks can each take a part of K (split-K).
//
// With a 2x2 max pool after it, the positions are those of the even rows alone. The upper half of a tile has a run
// of them, and the lower half has the run below it, so that the epilogue finds each whole window in one tile.
//
// Defined by the host: PASS; POOL; OUT, the output's type; TILE_M, TILE_N and TILE_K, the part of M and N that a block
// has at a time and the part of K that it takes in a step; STAGES, the steps that shared memory holds; THREADS and
// BLOCKS_PER_SM; and SHARED_BYTES.

#include "common.cuh"

#define FORWARD 0
#define INPUT_GRAD 1
#define WEIGHT_GRAD 2

#define NO_POOL 0
#define POOL_POSITIONS 1  // two neighbouring pixels of a row are two positions
#define POOL_VECTORS 2    // they are in one wide pixel, as two runs of 8 columns side by side

constexpr int TILE_POSITIONS = POOL == NO_POOL ? TILE_M : TILE_M / 2;

// The launcher checks these names against those of gemm.py. The source is the tensor that patches are gathered from.
struct Geometry {
    int positions, rows, cols;           // of the window: in the whole batch, then down and across one image
    int stride_h, stride_w, top, left;   // position (p, q) starts at (p * stride_h + top, q * stride_w + left)
    int kernel_h, kernel_w;              // the window's size
    int in_channels;                     // of the source
    int first_offset;                    // the window's place (r, s) meets the weights' kernel offset
    int offset_step_h, offset_step_w;    // first_offset + r * offset_step_h + s * offset_step_w
    int out_channels;                    // N
    int first_pixel;                     // of the output, for the first position
    int image_step, row_step, col_step;  // from there, in pixels
    int source_rows, source_cols;

    __device__ int patch_length() const { return kernel_h * kernel_w * in_channels; }
    __device__ int weight_offset(int r, int s) const { return first_offset + r * offset_step_h + s * offset_step_w; }
};

// The shuffle tells the compiler that the result is the same in all lanes. Addresses and descriptors that come from it
// then stay out of each lane's own registers.
__device__ inline int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP_SIZE, 0); }

// Where a position's window starts in the source. In the padding, the row or column is negative.
struct Corner {
    int col, row, image;
};

__device__ Corner corner_of(const Geometry& g, int position) {
    const int line = position / g.cols;  // its row, counted through the whole batch
    return {position % g.cols * g.stride_w + g.left, line % g.rows * g.stride_h + g.top, line / g.rows};
}
