// The implicit GEMM of gemm.cuh on Hopper, where TMA does im2col on the way into shared memory.
//
// The warps are specialised. One thread of the producer warp keeps STAGES steps of K in flight. Two consumer
// warpgroups, of four warps each, multiply 64 x TILE_N of the tile with wgmma. Each stage has two barriers: `full`,
// which TMA completes, and `empty`, which the consumers do. Tiles run across N on blockIdx.x and down M on blockIdx.y.
//
// TMA moves boxes that are 64 channels wide, so the patch axis is (kernel offset, channel) with the channels rounded up
// to whole boxes. Defined by the host, besides those of the headers: the WGMMA macro.

#include "gemm.cuh"
#include "gemm_epilogue.cuh"
#include "hopper.cuh"

constexpr int BOX = 64;  // rows and columns
constexpr int BOX_ROW_BYTES = BOX * sizeof(bf16);
constexpr int BOX_BYTES = BOX * BOX_ROW_BYTES;
constexpr int A_BYTES = TILE_M * BOX_ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + TILE_N * BOX_ROW_BYTES;
constexpr int WARPGROUP = 4;  // warps
constexpr int CONSUMER_WARPS = TILE_M / FRAGMENT_ROWS;
constexpr int PRODUCER_WARP = CONSUMER_WARPS;
constexpr int WGMMA_K = 16;
constexpr int BARRIER_BYTES = 8;

// Shared memory holds the stages, then the consumers' staging areas, then the barriers.
constexpr int STAGING_START = STAGES * STAGE_BYTES;
constexpr int BARRIERS_START = STAGING_START + CONSUMER_WARPS * STAGING_BYTES;

static_assert(TILE_K == BOX && TILE_M == 2 * BOX, "a step is one box of K, and a warpgroup has one box of M");
static_assert(THREADS == (CONSUMER_WARPS + 1) * WARP_SIZE, "the consumers and the producer");
static_assert(BARRIERS_START + 2 * STAGES * BARRIER_BYTES <= SHARED_BYTES, "the host must reserve all three parts");

// wgmma's descriptor of an operand in shared memory. Addresses and distances count in units of 16 bytes.
__device__ u64 descriptor(u32 address) {
    const u64 start = (address & 0x3FFFF) >> 4;
    const u64 between_boxes = BOX_BYTES >> 4;
    const u64 between_eight_rows = 8 * BOX_ROW_BYTES >> 4;
    const u64 swizzle_128_bytes = 1;
    return start | between_boxes << 16 | between_eight_rows << 32 | swizzle_128_bytes << 62;
}

// A place in the ring of stages. The parity of a barrier's phase flips each time round.
struct Ring {
    int stage = 0;
    int parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// The parameters from `out` on are those of the Epilogue.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    conv(const __grid_constant__ TensorMap patches, const __grid_constant__ TensorMap matrix, const Geometry g,
         OUT* out, Pitch out_pitch, const bf16* addend, Pitch addend_pitch, const float* scale, const float* shift,
         const float* mean, const bf16* norm_input, double* sums, int norm_channels) {
    extern __shared__ __align__(1024) char shared[];
    const Epilogue epilogue = {(bf16*)out, out_pitch, addend,     addend_pitch, scale,
                               shift,      mean,      norm_input, sums,         norm_channels};
    char* stagings = shared + STAGING_START;
    const u32 stages = shared_address(shared);
    auto full = [&](int stage) { return stages + BARRIERS_START + BARRIER_BYTES * stage; };
    auto empty = [&](int stage) { return stages + BARRIERS_START + BARRIER_BYTES * (STAGES + stage); };
    const int warp = warp_id();
    const int lane = lane_id();
    const int first_col = blockIdx.x * TILE_N;
    const int boxes_per_offset = ceil_div(g.in_channels, BOX);
    const int patch_boxes = g.kernel_h * g.kernel_w * boxes_per_offset;

#if PASS == WEIGHT_GRAD
    // A block has one tile, and takes every gridDim.z-th step of K (split-K).
    const int tiles = gridDim.y;
    const int steps = (ceil_div(g.positions, TILE_K) - blockIdx.z + gridDim.z - 1) / gridDim.z;
#else
    // A block stays on its multiprocessor, and takes tile after tile.
    const int tiles = ceil_div(g.positions, TILE_POSITIONS);
    const int steps = patch_boxes;
#endif

    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            barrier_init(full(stage), 1);
            barrier_init(empty(stage), CONSUMER_WARPS);
        }
        show_barriers_to_tma();
    }
    __syncthreads();
    Ring ring;

    if (warp == PRODUCER_WARP) {
        if (lane != 0) return;
        auto claim_stage = [&]() {
            barrier_wait(empty(ring.stage), ring.parity ^ 1);  // the first time round, this passes at once
            barrier_expect(full(ring.stage), STAGE_BYTES);
        };
#if PASS == WEIGHT_GRAD
        // Each half of the tile is one box of the patch axis. A half past the end repeats the last, and is dropped.
        int channel[2];
        int r[2];
        int s[2];
        for (int half = 0; half < 2; half++) {
            const int box = min(2 * (int)blockIdx.y + half, patch_boxes - 1);
            const int offset = box / boxes_per_offset;
            channel[half] = box % boxes_per_offset * BOX;
            r[half] = offset / g.kernel_w;
            s[half] = offset % g.kernel_w;
        }
        for (int step = 0; step < steps; step++, ring.advance()) {
            const int position = (blockIdx.z + step * gridDim.z) * TILE_K;
            const Corner corner = corner_of(g, position);
            const u32 a = stages + ring.stage * STAGE_BYTES;
            const u32 barrier = full(ring.stage);
            claim_stage();
            for (int half = 0; half < 2; half++) {
                load_patches(a + half * BOX_BYTES, patches, barrier, channel[half], corner, r[half], s[half]);
            }
            for (int i = 0; i < TILE_N / BOX; i++) {
                load_box(a + A_BYTES + i * BOX_BYTES, matrix, barrier, first_col + BOX * i, position, 0);
            }
        }
#else
        for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
            const Corner corner = corner_of(g, tile * TILE_POSITIONS);
            for (int r = 0; r < g.kernel_h; r++) {
                for (int s = 0; s < g.kernel_w; s++) {
                    for (int channel = 0; channel < g.in_channels; channel += TILE_K, ring.advance()) {
                        const u32 a = stages + ring.stage * STAGE_BYTES;
                        const u32 barrier = full(ring.stage);
                        const int offset = g.weight_offset(r, s);
                        claim_stage();
                        load_patches(a, patches, barrier, channel, corner, r, s);
#if POOL != NO_POOL
                        load_patches(a + BOX_BYTES, patches, barrier, channel, corner, r + g.stride_h / 2, s);
#endif
#if PASS == INPUT_GRAD
                        load_box(a + A_BYTES, matrix, barrier, channel, first_col, offset);
#else
                        for (int i = 0; i < TILE_N / BOX; i++) {
                            load_box(a + A_BYTES + i * BOX_BYTES, matrix, barrier, first_col + BOX * i, channel,
                                     offset);
                        }
#endif
                    }
                }
            }
        }
#endif
        return;
    }

    // From one wgmma to the next, K moves along a box's rows, or else down them if the operand is transposed.
    constexpr int ALONG_ROWS = WGMMA_K * sizeof(bf16);
    constexpr int DOWN_ROWS = WGMMA_K * BOX_ROW_BYTES;
    constexpr int A_STEP = PASS == WEIGHT_GRAD ? DOWN_ROWS : ALONG_ROWS;
    constexpr int B_STEP = PASS == INPUT_GRAD ? ALONG_ROWS : DOWN_ROWS;
    float acc[FRAGMENTS_ACROSS * FRAGMENT_FLOATS];
    NormSums own_sums[FRAGMENTS_ACROSS] = {};

    for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
        int previous_stage = 0;
        for (int step = 0; step < steps; step++, ring.advance()) {
            const u32 a = stages + ring.stage * STAGE_BYTES + warp / WARPGROUP * BOX_BYTES;
            const u32 b = stages + ring.stage * STAGE_BYTES + A_BYTES;
            barrier_wait(full(ring.stage), ring.parity);
            wgmma_begin();
#pragma unroll
            for (int k = 0; k < TILE_K / WGMMA_K; k++) {
                const bool accumulate = step > 0 || k > 0;  // the first overwrites, so nothing needs zeroing
                WGMMA(acc, descriptor(a + k * A_STEP), descriptor(b + k * B_STEP), accumulate);
            }
            wgmma_commit();
            wgmma_wait<1>();  // the step before is done, and this one runs on
            if (step > 0 && lane == 0) barrier_arrive(empty(previous_stage));
            previous_stage = ring.stage;
        }
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < FRAGMENTS_ACROSS * FRAGMENT_FLOATS; i++) pin(acc[i]);
        if (lane == 0) barrier_arrive(empty(previous_stage));

#if PASS == WEIGHT_GRAD
        const int box = 2 * tile + warp / WARPGROUP;
        const int offset_row = box / boxes_per_offset * g.in_channels;  // the first of this kernel offset
        const int row = offset_row + box % boxes_per_offset * BOX + warp % WARPGROUP * FRAGMENT_ROWS;
#pragma unroll
        for (int f = 0; f < FRAGMENTS_ACROSS; f++) {
            const int col = first_col + FRAGMENT_COLS * f;
            if (box < patch_boxes)
                add_fragment(g, acc + FRAGMENT_FLOATS * f, row, offset_row + g.in_channels, col, out);
        }
#else
        const int row = tile * TILE_POSITIONS + warp * FRAGMENT_ROWS % TILE_POSITIONS;
#pragma unroll
        for (int f = 0; f < FRAGMENTS_ACROSS; f++) {
            const int col = first_col + FRAGMENT_COLS * f;
            finish_fragment<CONSUMER_WARPS>(g, acc + FRAGMENT_FLOATS * f, epilogue, row, col, stagings, own_sums[f]);
        }
#endif
    }
    add_norm_sums<CONSUMER_WARPS, FRAGMENTS_ACROSS>(g, own_sums, epilogue, 0, first_col, stagings);
}
