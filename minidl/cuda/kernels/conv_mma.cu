// The implicit GEMM of gemm.cuh on mma.sync, for Ampere and later.
//
// Four or eight warps make a TILE_M x TILE_N tile. While they multiply one step of K, asynchronous copies (cp.async)
// gather the next ones into a ring of stages in shared memory. The patch axis is (kernel offset, channel) flattened, so
// narrow layers waste nothing. Tiles run across N on blockIdx.x and down M on blockIdx.y, and split-K is on blockIdx.z.
// A tile that is narrower than a fragment must cover all of N. The rest of the fragment is then zeros, and is dropped.

#include "gemm.cuh"
#include "gemm_epilogue.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int A_BYTES = TILE_M * TILE_K * sizeof(bf16);
constexpr int STAGE_BYTES = A_BYTES + TILE_N * TILE_K * sizeof(bf16);
// The warps stand side by side across the tile, and each has this many fragments, one below the other.
constexpr int WARP_FRAGMENTS = TILE_M / FRAGMENT_ROWS * FRAGMENTS_ACROSS / WARPS;
constexpr int THREAD_FLOATS = WARP_FRAGMENTS * FRAGMENT_FLOATS;  // of accumulators

// A tile keeps the order of global memory. It counts as transposed if K runs down its rows, and not along them.
constexpr bool A_TRANSPOSED = PASS == WEIGHT_GRAD;
constexpr bool B_TRANSPOSED = PASS != INPUT_GRAD;

// Copies move vectors of eight values. A round of copies covers whole rows of a tile, or else a part of all the rows of
// a transposed one.
constexpr int VECTOR = 8;
constexpr int THREADS_ACROSS = TILE_K / VECTOR;
constexpr int THREADS_DOWN = THREADS / THREADS_ACROSS;
constexpr int TRANSPOSED_THREADS_ACROSS = THREADS / TILE_K;
constexpr int A_COPIES = TILE_M / THREADS_DOWN;  // for each thread
constexpr int B_COPIES = TILE_N / THREADS_DOWN;
constexpr int WARP_COLS = TILE_N / FRAGMENTS_ACROSS;

static_assert(A_COPIES > 0 && B_COPIES > 0 && WARP_FRAGMENTS > 0, "the tile is too small for this many threads");
static_assert(SHARED_BYTES == STAGES * STAGE_BYTES, "the host must reserve the stages");
static_assert(WARPS * STAGING_BYTES + sizeof(int) <= SHARED_BYTES, "the epilogue borrows the stages");

// The byte at which a vector lies in a tile with rows of ROW_LENGTH values. The XOR spreads any 8 rows over all banks.
template <int ROW_LENGTH>
__device__ u32 swizzled(int row, int vector) {
    constexpr int VECTORS = ROW_LENGTH / VECTOR;
    const int twist = VECTORS == 4 ? row / 2 % 4 : row % 8;
    return sizeof(Bf16x8) * (row * VECTORS + (vector ^ twist));
}

// A place on the patch axis: row r and column s of the window, and a channel.
struct PatchIndex {
    int r, s, channel;

    // Moves on with no division.
    __device__ void advance(const Geometry& g, int distance) {
        for (channel += distance; channel >= g.in_channels; channel -= g.in_channels) {
            s++;
            if (s == g.kernel_w) {
                s = 0;
                r++;
            }
        }
    }
};

__device__ PatchIndex patch_index(const Geometry& g, int flat) {
    const int offset = flat / g.in_channels;
    return {offset / g.kernel_w, offset % g.kernel_w, flat % g.in_channels};
}

// This is im2col: it starts the copy of one vector of the patch matrix. Padding, and what is past an end, gives zeros.
__device__ void gather(u32 to, const Geometry& g, const bf16* source, int pitch, Corner corner, PatchIndex index,
                       bool exists) {
    const int row = corner.row + index.r;
    const int col = corner.col + index.s;
    // As an unsigned number, a negative one is too large.
    const bool valid = exists && index.r < g.kernel_h && (u32)row < (u32)g.source_rows && (u32)col < (u32)g.source_cols;
    const int from = ((corner.image * g.source_rows + row) * g.source_cols + col) * pitch + index.channel;
    copy_async(to, source + (valid ? from : 0), valid);
}

// Fills the stages of one tile in turn.
struct TileLoader {
    const Geometry& g;
    const bf16* source;
    const Pitch source_pitch;
    const bf16* matrix;
    const int first_row;  // of the tile, in M
    const int first_col;  // in N
    const int k_end;
    int k;  // where the next stage starts
    const int row = threadIdx.x / THREADS_ACROSS;
    const int vector = threadIdx.x % THREADS_ACROSS;
    const int k_row = threadIdx.x / TRANSPOSED_THREADS_ACROSS;  // in a transposed tile

    // The vector of that row which this thread copies in round i.
    __device__ int transposed_vector(int i) const {
        return threadIdx.x % TRANSPOSED_THREADS_ACROSS + TRANSPOSED_THREADS_ACROSS * i;
    }

#if PASS == WEIGHT_GRAD
    // A row of A's tile is one position. The thread keeps its places on the patch axis, and the position moves on.
    PatchIndex indices[A_COPIES];

    __device__ void begin() {
#pragma unroll
        for (int i = 0; i < A_COPIES; i++) indices[i] = patch_index(g, first_row + VECTOR * transposed_vector(i));
    }

    __device__ void fill_a(u32 tile) {
        const Corner corner = corner_of(g, k + k_row);
#pragma unroll
        for (int i = 0; i < A_COPIES; i++) {
            const u32 to = tile + swizzled<TILE_M>(k_row, transposed_vector(i));
            gather(to, g, source, source_pitch, corner, indices[i], k + k_row < k_end);
        }
    }

    __device__ void advance() { k += TILE_K; }
#else
    // The thread keeps its positions, and its place on the patch axis moves on.
    Corner corners[A_COPIES];
    PatchIndex index;

    __device__ void begin() {
#pragma unroll
        for (int i = 0; i < A_COPIES; i++) {
            const int m = row + THREADS_DOWN * i;
            corners[i] = corner_of(g, first_row + m % TILE_POSITIONS);
            if (POOL != NO_POOL && m >= TILE_POSITIONS) corners[i].row += g.stride_h / 2;
        }
        index = patch_index(g, k + VECTOR * vector);
    }

    __device__ void fill_a(u32 tile) {
#pragma unroll
        for (int i = 0; i < A_COPIES; i++) {
            const int m = row + THREADS_DOWN * i;
            const bool exists = first_row + m % TILE_POSITIONS < g.positions;
            gather(tile + swizzled<TILE_K>(m, vector), g, source, source_pitch, corners[i], index, exists);
        }
    }

    __device__ void advance() {
        k += TILE_K;
        index.advance(g, TILE_K);
    }
#endif

#if PASS == INPUT_GRAD
    // The weights are [kernel offset, N, in_channels] here, so K runs along their rows.
    __device__ void fill_b(u32 tile) {
#pragma unroll
        for (int i = 0; i < B_COPIES; i++) {
            const int n = row + THREADS_DOWN * i;
            const int col = first_col + n;
            const int from = (g.weight_offset(index.r, index.s) * g.out_channels + col) * g.in_channels + index.channel;
            const bool valid = col < g.out_channels && k + VECTOR * vector < k_end;
            copy_async(tile + swizzled<TILE_K>(n, vector), matrix + (valid ? from : 0), valid);
        }
    }
#else
    // B is a plain matrix [K, N].
    __device__ void fill_b(u32 tile) {
#pragma unroll
        for (int i = 0; i < B_COPIES; i++) {
            const int own_vector = transposed_vector(i);
            const int col = first_col + VECTOR * own_vector;
            const int from = (k + k_row) * g.out_channels + col;
            const bool valid = col < g.out_channels && k + k_row < k_end;
            copy_async(tile + swizzled<TILE_N>(k_row, own_vector), matrix + (valid ? from : 0), valid);
        }
    }
#endif

    __device__ void fill(u32 stage) {
        fill_a(stage);
        fill_b(stage + A_BYTES);
        advance();
    }
};

// The row that this lane names to load_matrices, of the 8x8 matrix at (mn, k) in a tile that is TILE_MN by TILE_K.
template <bool TRANSPOSED, int TILE_MN>
__device__ u32 matrix_row(int mn, int k) {
    const int within = lane_id() % 8;
    return TRANSPOSED ? swizzled<TILE_MN>(k + within, mn / VECTOR) : swizzled<TILE_K>(mn + within, k / VECTOR);
}

// acc += this warp's part of the stage's A @ B, from (warp_row, warp_col) of the tile. One mma is 16 x 8 by 16 of K.
__device__ void multiply_stage(float* acc, u32 stage, int warp_row, int warp_col) {
    // Which of load_matrices' four 8x8 matrices this lane names.
    const int odd = lane_id() / 8 % 2;
    const int late = lane_id() / 16;
#pragma unroll
    for (int k = 0; k < TILE_K; k += 16) {
        u32 a[WARP_FRAGMENTS][4];
#pragma unroll
        for (int f = 0; f < WARP_FRAGMENTS; f++) {
            const int m = warp_row + FRAGMENT_ROWS * f + 8 * odd;
            load_matrices<A_TRANSPOSED>(a[f], stage + matrix_row<A_TRANSPOSED, TILE_M>(m, k + 8 * late));
        }
#pragma unroll
        for (int j = 0; j < WARP_COLS / 8; j += 2) {
            u32 b[4];  // for two runs of 8 columns
            const int n = warp_col + 8 * (j + late);
            load_matrices<B_TRANSPOSED>(b, stage + A_BYTES + matrix_row<B_TRANSPOSED, TILE_N>(n, k + 8 * odd));
#pragma unroll
            for (int f = 0; f < WARP_FRAGMENTS; f++) {
                multiply_add(acc + FRAGMENT_FLOATS * f + 4 * j, a[f], b);
                multiply_add(acc + FRAGMENT_FLOATS * f + 4 * j + 4, a[f], b + 2);
            }
        }
    }
}

// Split-K for a bf16 output, whose epilogue needs whole sums. Each block has one tile. It stores its accumulators in
// its own part of `partial_sums`, and counts itself in `arrivals`. The last block to arrive adds up all the parts into
// `acc`, always in the same order, and it alone gets true.
__device__ bool combine_splits(float* acc, float4* partial_sums, int* arrivals, int* shared_flag) {
    constexpr int PART_VECTORS = THREAD_FLOATS / 4 * THREADS;
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4* parts = partial_sums + tile * gridDim.z * PART_VECTORS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < THREAD_FLOATS; i += 4) {
        parts[blockIdx.z * PART_VECTORS + i / 4 * THREADS] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    }
    __threadfence();  // other blocks must see our part before they see us arrive
    __syncthreads();
    if (threadIdx.x == 0) *shared_flag = atomicAdd(arrivals + tile, 1) == gridDim.z - 1;
    __syncthreads();
    if (!*shared_flag) return false;
    __threadfence();

#pragma unroll
    for (int i = 0; i < THREAD_FLOATS; i++) acc[i] = 0;
    for (int split = 0; split < gridDim.z; split++) {
#pragma unroll
        for (int i = 0; i < THREAD_FLOATS; i += 4) {
            const float4 part = __ldcg(parts + split * PART_VECTORS + i / 4 * THREADS);  // not through the L1 cache
            acc[i] += part.x;
            acc[i + 1] += part.y;
            acc[i + 2] += part.z;
            acc[i + 3] += part.w;
        }
    }
    return true;
}

// The parameters from `out` to `norm_channels` are those of the Epilogue. The last two are for combine_splits:
// `partial_sums` has a tile for each block, and `arrivals` a count for each tile, which must start as zero.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    conv(const bf16* source, Pitch source_pitch, const bf16* matrix, const Geometry g, OUT* out, Pitch out_pitch,
         const bf16* addend, Pitch addend_pitch, const float* scale, const float* shift, const float* mean,
         const bf16* norm_input, double* sums, int norm_channels, float4* partial_sums, int* arrivals) {
    extern __shared__ __align__(1024) char shared[];
    const Epilogue epilogue = {(bf16*)out, out_pitch, addend,     addend_pitch, scale,
                               shift,      mean,      norm_input, sums,         norm_channels};
    const u32 stages = shared_address(shared);
    const int warp = warp_id();
    const int own_fragment = warp % FRAGMENTS_ACROSS;
    const int warp_row = warp / FRAGMENTS_ACROSS * FRAGMENT_ROWS * WARP_FRAGMENTS;
    const int warp_col = FRAGMENT_COLS * own_fragment;
    const int first_col = blockIdx.x * TILE_N;

    const int m_end = PASS == WEIGHT_GRAD ? g.patch_length() : g.positions;
    const int k_end = PASS == WEIGHT_GRAD ? g.positions : g.patch_length();
    // This block's part of K.
    const int all_steps = ceil_div(k_end, TILE_K);
    const int first_step = (i64)all_steps * blockIdx.z / gridDim.z;
    const int steps = (i64)all_steps * (blockIdx.z + 1) / gridDim.z - first_step;
    NormSums own_sums = {};

    for (int tile = blockIdx.y; tile * TILE_POSITIONS < m_end; tile += gridDim.y) {
        TileLoader loader{g,         source, source_pitch,       matrix, tile * TILE_POSITIONS,
                          first_col, k_end,  first_step * TILE_K};
        loader.begin();
        float acc[THREAD_FLOATS] = {};
        for (int step = 1 - STAGES; step < steps; step++) {
            const int step_to_load = step + STAGES - 1;
            if (step >= 0) wait_copies<STAGES - 2>();
            __syncthreads();  // this step's stage is full, and the last step's is free
            if (step_to_load < steps) loader.fill(stages + step_to_load % STAGES * STAGE_BYTES);
            commit_copies();
            if (step >= 0) multiply_stage(acc, stages + step % STAGES * STAGE_BYTES, warp_row, warp_col);
        }
        __syncthreads();  // the stages are free for the epilogue

        const int first_row = tile * TILE_POSITIONS + warp_row % TILE_POSITIONS;
        const int col = first_col + warp_col;
        int* flag = (int*)(shared + WARPS * STAGING_BYTES);
        if (PASS != WEIGHT_GRAD && gridDim.z > 1 && !combine_splits(acc, partial_sums, arrivals, flag)) return;
#pragma unroll
        for (int f = 0; f < WARP_FRAGMENTS; f++) {
            const int row = first_row + FRAGMENT_ROWS * f;
            if (PASS == WEIGHT_GRAD) {
                add_fragment(g, acc + FRAGMENT_FLOATS * f, row, m_end, col, (float*)out);
            } else {
                finish_fragment<WARPS>(g, acc + FRAGMENT_FLOATS * f, epilogue, row, col, shared, own_sums);
            }
        }
    }
    add_norm_sums<WARPS, 1>(g, &own_sums, epilogue, own_fragment, first_col, shared);
}
