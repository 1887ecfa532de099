// All the inline PTX that is not Hopper's alone, as small named helpers. The simulator has stand-ins for them.
// clang-format off: it would run an instruction's operands into its text

__device__ inline u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The bits of a float as a bf16, rounded to nearest and ties to even, for cards with no instruction that does it.
__device__ inline u32 round_to_bf16(float value) {
    if (value != value) return 0x7FFF;  // rounding a NaN's bits could carry into the sign, and leave a zero
    const u32 bits = __float_as_uint(value);
    const u32 last_kept_bit = bits >> 16 & 1;
    return (bits + 0x7FFF + last_kept_bit) >> 16;
}

// Two floats as two bf16, rounded to nearest.
__device__ inline u32 pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return round_to_bf16(low) | round_to_bf16(high) << 16;
#endif
}

// to[0] += first and to[1] += second, atomically.
__device__ inline void atomic_add_two(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(to), "f"(first), "f"(second) : "memory");
#else
    atomicAdd(to, first);
    atomicAdd(to + 1, second);
#endif
}

// Waits for the first `threads` threads of the block only.
template <int threads>
__device__ void sync_first() { asm volatile("bar.sync 1, %0;" :: "n"(threads) : "memory"); }

// Starts a copy of 16 bytes into shared memory, or of zeros if the source is not `valid`.
__device__ inline void copy_async(u32 to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// Closes a group of copies. `wait_copies` returns when no more than `pending` of this thread's groups are under way.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending>
__device__ void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory"); }

// Loads four 8x8 matrices from shared memory. Lane l names row l % 8 of matrix l / 8, and gets two values of row l / 4
// of each.
template <bool transposed>
__device__ void load_matrices(u32* to, u32 row) {
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// The reverse, on Hopper and later.
__device__ inline void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// sum (16x8) += a (16x16) @ b (16x8), each spread over the warp.
__device__ inline void multiply_add(float* sum, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
