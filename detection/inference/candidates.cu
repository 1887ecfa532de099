// Picks the candidates for NMS: each image's best (box, class) pairs, as a table that is sorted best first.
// Defined by the host: MAX_CANDIDATES, a power of two.

#include "common.cuh"

constexpr int BYTE_VALUES = 256;
constexpr int COLUMNS = 6;  // x1, y1, x2, y2, score, label

// A key is a score's bits above the inverted index of its pair. Positive floats are ordered as their bits are,
// so no two keys are equal, and descending keys are a stable sort by score.
__device__ u64 make_key(float score, u32 pair) { return (u64)__float_as_uint(score) << 32 | ~pair; }
__device__ float score_of(u64 key) { return __uint_as_float(key >> 32); }
__device__ u32 pair_of(u64 key) { return ~(u32)key; }

// One thread for each of the (images, boxes, classes) scores. Those above their class's minimum are listed in
// `keys`, which is (images, pairs), in any order. `counts` starts at zero.
extern "C" __global__ void collect(const float* scores, const float* min_scores, u64* keys, int* counts, int images,
                                   int pairs, int classes) {
    const int i = thread_index();
    if (i >= images * pairs) return;
    if (scores[i] > min_scores[i % classes]) {
        const int image = i / pairs;
        const int position = atomicAdd(counts + image, 1);
        keys[image * pairs + position] = make_key(scores[i], i % pairs);
    }
}

// Radix select: returns the smallest of the MAX_CANDIDATES largest keys, found a byte at a time from the top.
__device__ u64 smallest_key_to_keep(const u64* keys, int count) {
    __shared__ int histogram[BYTE_VALUES];
    u64 prefix = 0;               // the bytes found so far
    int wanted = MAX_CANDIDATES;  // its rank among the keys with that prefix
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int byte = threadIdx.x; byte < BYTE_VALUES; byte += blockDim.x) histogram[byte] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const bool has_prefix = (keys[i] ^ prefix) >> shift < BYTE_VALUES;
            if (has_prefix) atomicAdd(histogram + (keys[i] >> shift) % BYTE_VALUES, 1);
        }
        __syncthreads();
        int byte = BYTE_VALUES - 1;
        while (histogram[byte] < wanted) {
            wanted -= histogram[byte];
            byte--;
        }
        prefix |= (u64)byte << shift;
        __syncthreads();
    }
    return prefix;
}

// Bitonic sort, by the whole block. `length` is a power of two.
__device__ void sort_descending(u64* keys, int length) {
    for (int run = 2; run <= length; run *= 2) {
        for (int gap = run / 2; gap > 0; gap /= 2) {
            for (int i = threadIdx.x; i < length; i += blockDim.x) {
                const int partner = i ^ gap;
                if (partner < i) continue;
                const u64 first = keys[i];
                const u64 second = keys[partner];
                const bool descending = (i & run) == 0;
                if ((first < second) == descending) {
                    keys[i] = second;
                    keys[partner] = first;
                }
            }
            __syncthreads();
        }
    }
}

// One block for each image fills `tables`, which is (images, rows, COLUMNS), from `boxes`: (images, boxes, 4).
extern "C" __global__ void fill_tables(const u64* keys, const int* counts, const float* boxes, float* tables, int rows,
                                       int box_count, int classes) {
    __shared__ u64 best[MAX_CANDIDATES];
    __shared__ int filled;
    const int image = blockIdx.x;
    keys += image * box_count * classes;
    boxes += image * box_count * 4;
    float* table = tables + image * rows * COLUMNS;

    const int listed = counts[image];
    const int count = min(listed, MAX_CANDIDATES);
    const u64 smallest = listed > MAX_CANDIDATES ? smallest_key_to_keep(keys, listed) : 0;
    int padded_count = 1;
    while (padded_count < count) padded_count *= 2;
    for (int i = threadIdx.x; i < padded_count; i += blockDim.x) best[i] = 0;
    if (threadIdx.x == 0) filled = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < listed; i += blockDim.x)
        if (keys[i] >= smallest) best[atomicAdd(&filled, 1)] = keys[i];
    __syncthreads();
    sort_descending(best, padded_count);

    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const u32 pair = pair_of(best[i]);
        const float* box = boxes + pair / classes * 4;
        float* row = table + i * COLUMNS;
        for (int corner = 0; corner < 4; corner++) row[corner] = box[corner];
        row[4] = score_of(best[i]);
        row[5] = pair % classes;
    }
}
