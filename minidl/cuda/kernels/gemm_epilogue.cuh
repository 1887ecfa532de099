// The epilogue of both GEMMs, which turns accumulators into output.
//
// It works on one fragment at a time: a warp's 16 rows by 64 columns, of which each lane holds 32 floats. The tensor
// cores decide which: acc[4j + 2h + e] is row lane / 4 + 8h, column 8j + 2 (lane % 4) + e. Written from there, a row
// would go out in scraps, so a bf16 output passes through a staging area in shared memory, and leaves in 16-byte
// stores.
//
// The staged values also serve batch norm, which then needs no pass of its own for its sums. Forward, those are the
// moments of the output. The input's gradient is that of the block before this one, so backward they are its sums.
//
// Defined by the host, besides those of activation.cuh: STAGING_ROW_BYTES; HAS_ADDEND; and HAS_NORM, which says that a
// forward pass finishes the whole block, and that an input's gradient takes the sums.

#include "activation.cuh"

constexpr int FRAGMENT_ROWS = 16;
constexpr int FRAGMENT_COLS = 64;
constexpr int FRAGMENT_FLOATS = FRAGMENT_ROWS * FRAGMENT_COLS / WARP_SIZE;             // in each lane
constexpr int FRAGMENTS_ACROSS = TILE_N < FRAGMENT_COLS ? 1 : TILE_N / FRAGMENT_COLS;  // in a tile
constexpr int STAGING_BYTES = FRAGMENT_ROWS * STAGING_ROW_BYTES;                       // for each warp
static_assert(STAGING_ROW_BYTES == FRAGMENT_COLS * sizeof(bf16) + 16, "a row is padded against bank conflicts");

// The arrays that the epilogue reads and writes. Those that a variant does not use are null.
struct Epilogue {
    bf16* out;
    Pitch out_pitch;
    const bf16* addend;
    Pitch addend_pitch;
    const float* scale;  // of the norm. Forward they are [N], and backward [norm_channels].
    const float* shift;
    const float* mean;
    const bf16* norm_input;  // laid out like a contiguous `out`
    double* sums;            // [2, norm_channels], which is added to
    int norm_channels;       // column n is channel n % norm_channels: a wide pixel has each several times
};

// Adds the fragment to a float32 matrix of N columns, at (first_row, first_col). Rows from `end_row` on don't exist.
__device__ void add_fragment(const Geometry& g, const float* acc, int first_row, int end_row, int first_col,
                             float* out) {
    const int lane = lane_id();
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int row = first_row + lane / 4 + 8 * h;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const int col = first_col + 8 * j + 2 * (lane % 4);
            if (row >= end_row || col >= g.out_channels) continue;
            atomic_add_two(out + (i64)row * g.out_channels + col, acc[4 * j + 2 * h], acc[4 * j + 2 * h + 1]);
        }
    }
}

// The output's pixel for row lane % 16 of a fragment, or -1 if that is past the end.
__device__ int row_pixel(const Geometry& g, int first_row) {
    const int position = first_row + threadIdx.x % FRAGMENT_ROWS;
    const int line = position / g.cols;
    if (position >= g.positions) return -1;
    return g.first_pixel + line / g.rows * g.image_step + line % g.rows * g.row_step + position % g.cols * g.col_step;
}

// Rounds the fragment into the warp's `staging`. For a whole block, that is activation(acc * scale + shift).
__device__ void stage_fragment(const Geometry& g, const float* acc, const Epilogue& e, int first_col, char* staging) {
    const int lane = lane_id();
    auto pair = [&](int j, int h) {
        float low = acc[4 * j + 2 * h];
        float high = acc[4 * j + 2 * h + 1];
        if (PASS == FORWARD && HAS_NORM) {
            // Columns past the end are dropped later.
            const int col = min(first_col + 8 * j + 2 * (lane % 4), g.out_channels - 2);
            low = ACTIVATION(low * e.scale[col] + e.shift[col]).value;
            high = ACTIVATION(high * e.scale[col + 1] + e.shift[col + 1]).value;
        }
        return pack(low, high);
    };
    __syncwarp();  // all lanes have read the fragment before this one
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
#if __CUDA_ARCH__ >= 900
        const u32 row = shared_address(staging + lane % 16 * STAGING_ROW_BYTES + 16 * (j + lane / 16));
        store_matrices(row, pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1));
#else
#pragma unroll
        for (int i = 0; i < 4; i++) {
            char* row = staging + (lane / 4 + 8 * (i % 2)) * STAGING_ROW_BYTES;
            *(u32*)(row + 16 * (j + i / 2) + 4 * (lane % 4)) = pair(j + i / 2, i % 2);
        }
#endif
    }
    __syncwarp();
}

__device__ u32 add_pairs(u32 a, u32 b) { return pack(low_of(a) + low_of(b), high_of(a) + high_of(b)); }

__device__ uint4 add_vectors(uint4 a, uint4 b) {
    return {add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w)};
}

// Writes the staged rows, four at a time with eight lanes to a row. `pixel` is this lane's row_pixel. With HAS_ADDEND,
// they first get the addend.
__device__ void store_staged(const Geometry& g, char* staging, const Epilogue& e, int pixel, int first_col) {
    const int lane = lane_id();
    const int col = first_col + 8 * (lane % 8);
    int pixels[4];
    uint4 addends[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pixels[i] = __shfl_sync(ALL_LANES, pixel, 4 * i + lane / 8);
        if (col >= g.out_channels) pixels[i] = -1;
        if (HAS_ADDEND && pixels[i] >= 0) addends[i] = *(const uint4*)(e.addend + pixels[i] * e.addend_pitch + col);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (pixels[i] < 0) continue;
        uint4* staged = (uint4*)(staging + (4 * i + lane / 8) * STAGING_ROW_BYTES + 16 * (lane % 8));
        const uint4 values = HAS_ADDEND ? add_vectors(*staged, addends[i]) : *staged;
        *(uint4*)(e.out + pixels[i] * e.out_pitch + col) = values;
        if (PASS == INPUT_GRAD && HAS_NORM && HAS_ADDEND)
            *staged = values;  // the norm's sums are of the whole gradient
    }
}

// Writes the maxima of 2x2 windows. The warp that is WARPS / 2 away has staged the same positions in the other row of
// pixels, and each of the two takes eight of them. That leaves one vector of the output for each lane.
template <int WARPS>
__device__ void store_pooled(const Geometry& g, const char* stagings, const Epilogue& e, int first_row, int first_col) {
    const int lane = lane_id();
    const int warp = threadIdx.x / WARP_SIZE;
    const int row = warp / (WARPS / 2) * 8 + (POOL == POOL_POSITIONS ? lane / 8 * 2 : lane / 4);
    const int vector = POOL == POOL_POSITIONS ? lane % 8 : lane % 4 * 2;
    constexpr int TO_THE_RIGHT = POOL == POOL_POSITIONS ? STAGING_ROW_BYTES : 16;
    constexpr int DOWN = WARPS / 2 * STAGING_BYTES;
    const char* corner = stagings + warp % (WARPS / 2) * STAGING_BYTES + row * STAGING_ROW_BYTES + 16 * vector;

    sync_first<WARP_SIZE * WARPS>();  // the other warp has staged its fragment
    Bf16x8 window[4];
#pragma unroll
    for (int i = 0; i < 4; i++) window[i] = *(const Bf16x8*)(corner + i / 2 * DOWN + i % 2 * TO_THE_RIGHT);
    sync_first<WARP_SIZE * WARPS>();  // and it has read ours, so we may stage the next

    float largest[8];
#pragma unroll
    for (int c = 0; c < 8; c++) {
        largest[c] = item(window[0], c);
#pragma unroll
        for (int i = 1; i < 4; i++) {
            const float value = item(window[i], c);
            if (value > largest[c] || value != value) largest[c] = value;  // a NaN wins, so that it is seen
        }
    }
    const int position = first_row + row;
    const int col = first_col + 8 * vector;
    const int at = POOL == POOL_POSITIONS ? position / 2 * e.out_pitch + col : position * e.out_pitch + col / 2;
    if (position < g.positions && col < g.out_channels) store((Bf16x8*)(e.out + at), largest);
}

// Batch norm's two sums, for the two neighbouring columns that a lane has in each row of the staging area.
struct NormSums {
    float2 first;
    float2 second;
};

__device__ u32 staged_pair(const char* staging, int row) {
    return *(const u32*)(staging + row * STAGING_ROW_BYTES + 4 * lane_id());
}

// Forward: the sums of y and of y * y. Rows past the end are zeros, and add nothing.
__device__ void sum_moments(const char* staging, NormSums& sums) {
#pragma unroll
    for (int row = 0; row < FRAGMENT_ROWS; row++) {
        const float low = low_of(staged_pair(staging, row));
        const float high = high_of(staged_pair(staging, row));
        sums.first.x += low;
        sums.first.y += high;
        sums.second.x += low * low;
        sums.second.y += high * high;
    }
}

// Backward: the sums of dz and of dz * (y - mean), as in norm.cu, where y is the input of the earlier block's norm.
struct NormGradSummer {
    u32 inputs[FRAGMENT_ROWS];
    float scale[2], shift[2], mean[2];

    // The loads start here, and arrive while the fragment is staged and stored.
    __device__ NormGradSummer(const Geometry& g, const Epilogue& e, int pixel, int first_col) {
        const int col = min(first_col + 2 * lane_id(), g.out_channels - 2);
#pragma unroll
        for (int row = 0; row < FRAGMENT_ROWS; row++) {
            const int own_pixel = __shfl_sync(ALL_LANES, pixel, row);
            inputs[row] = own_pixel < 0 ? 0 : *(const u32*)(e.norm_input + own_pixel * g.out_channels + col);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int channel = (col + i) % e.norm_channels;
            scale[i] = e.scale[channel];
            shift[i] = e.shift[channel];
            mean[i] = e.mean[channel];
        }
    }

    __device__ void add_one(int i, float grad, float y, float& first, float& second) const {
        const float dz = grad * ACTIVATION(y * scale[i] + shift[i]).derivative;
        first += dz;
        second += dz * (y - mean[i]);
    }

    __device__ void add_to(NormSums& sums, const char* staging) const {
        __syncwarp();  // other lanes have added the addend
#pragma unroll
        for (int row = 0; row < FRAGMENT_ROWS; row++) {
            const u32 grads = staged_pair(staging, row);
            add_one(0, low_of(grads), low_of(inputs[row]), sums.first.x, sums.second.x);
            add_one(1, high_of(grads), high_of(inputs[row]), sums.first.y, sums.second.y);
        }
    }
};

// The whole epilogue for a fragment of a bf16 output, which starts at position `first_row` and column `first_col`. The
// block's first WARPS warps call it together.
template <int WARPS>
__device__ void finish_fragment(const Geometry& g, const float* acc, const Epilogue& e, int first_row, int first_col,
                                char* stagings, NormSums& sums) {
    char* staging = stagings + warp_id() * STAGING_BYTES;
    const int pixel = row_pixel(g, first_row);
#if POOL != NO_POOL
    stage_fragment(g, acc, e, first_col, staging);
    store_pooled<WARPS>(g, stagings, e, first_row, first_col);
#elif PASS == INPUT_GRAD && HAS_NORM
    const NormGradSummer summer(g, e, pixel, first_col);
    stage_fragment(g, acc, e, first_col, staging);
    store_staged(g, staging, e, pixel, first_col);
    summer.add_to(sums, staging);
#else
    stage_fragment(g, acc, e, first_col, staging);
    store_staged(g, staging, e, pixel, first_col);
    if (PASS == FORWARD && e.sums) sum_moments(staging, sums);
#endif
}

// Adds the sums of the block's first WARPS warps to those of the epilogue, if it takes any. A warp has those of
// OWN_ACROSS fragments across the tile: all of them, or else the one numbered `own_fragment`.
template <int WARPS, int OWN_ACROSS>
__device__ void add_norm_sums(const Geometry& g, const NormSums* sums, const Epilogue& e, int own_fragment,
                              int first_col, char* stagings) {
    constexpr bool CAN_SUM = PASS == FORWARD || (PASS == INPUT_GRAD && HAS_NORM);
    if (!CAN_SUM || !e.sums) return;
    constexpr int COLS = FRAGMENTS_ACROSS * FRAGMENT_COLS;
    const int lane = lane_id();
    float* own_staging = (float*)(stagings + threadIdx.x / WARP_SIZE * STAGING_BYTES);  // [2, COLS]
    __syncwarp();
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS_ACROSS; fragment++) {
        const bool is_own = OWN_ACROSS == FRAGMENTS_ACROSS || fragment == own_fragment;
        const NormSums own = is_own ? sums[fragment % OWN_ACROSS] : NormSums{};
        *(float2*)(own_staging + FRAGMENT_COLS * fragment + 2 * lane) = own.first;
        *(float2*)(own_staging + COLS + FRAGMENT_COLS * fragment + 2 * lane) = own.second;
    }
    sync_first<WARP_SIZE * WARPS>();
    for (int i = threadIdx.x; i < 2 * COLS; i += WARP_SIZE * WARPS) {
        float total = 0;
        for (int warp = 0; warp < WARPS; warp++) total += ((float*)(stagings + warp * STAGING_BYTES))[i];
        const int col = first_col + i % COLS;
        double* totals = e.sums + i / COLS * e.norm_channels;
        if (col < g.out_channels) atomicAdd(totals + col % e.norm_channels, (double)total);  // padding adds zeros
    }
}
