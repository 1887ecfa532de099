// For kernels that sum over the pixels of each channel, or that read values for each channel once.
//
// Images are a matrix [pixels, packs_per_pixel] of PACKs, and a thread stays in one column of it. Columns run along
// threadIdx.x and blockIdx.y, and pixels along threadIdx.y and blockIdx.x.
// Defined by the host: PACK; MAX_THREADS, the most threads in a block; and BLOCKS_PER_SM.

constexpr int WIDTH = channels_in<PACK>;

__device__ inline int own_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

// Spreads the block's channels over all its threads: visit(the channel's index within the block, the channel).
template <class Visit>
__device__ void each_channel_of_block(int packs_per_pixel, Visit visit) {
    const int first = blockIdx.y * blockDim.x * WIDTH;
    const int count = min((int)blockDim.x * WIDTH, packs_per_pixel * WIDTH - first);
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.x * blockDim.y) visit(i, first + i);
}

// totals[channel] += the sum over the block's threads of their `values` for that channel. Every thread must call it.
template <class Value, class Total>
__device__ void add_down_block(const Value* values, Total* totals, int packs_per_pixel) {
    __shared__ Value partial[MAX_THREADS * WIDTH];  // [blockDim.y, row_length]
    const int row_length = blockDim.x * WIDTH;
    __syncthreads();  // an earlier call may still be reading
    EACH_CHANNEL(i) partial[threadIdx.y * row_length + threadIdx.x * WIDTH + i] = values[i];
    __syncthreads();
    each_channel_of_block(packs_per_pixel, [&](int within_block, int c) {
        Value total = 0;
        for (int row = 0; row < blockDim.y; row++) total += partial[row * row_length + within_block];
        atomicAdd(totals + c, (Total)total);
    });
}
