// Hopper's own PTX: barriers in shared memory (mbarrier), the Tensor Memory Accelerator (TMA), and the warpgroup's
// matrix product (wgmma). The simulator has stand-ins for them.
// clang-format off: it would run an instruction's operands into its text

// Describes a tensor and a box of it to TMA. The driver fills it in.
struct __align__(64) TensorMap { char bytes[128]; };

// A barrier completes a phase when `count` threads have arrived, and all the bytes that it expects have landed.
__device__ void barrier_init(u32 barrier, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count));
}

__device__ void show_barriers_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits until the phase of this parity is complete.
__device__ void barrier_wait(u32 barrier, int parity) {
    asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
                 :: "r"(barrier), "r"(parity) : "memory");
}

__device__ void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives, and tells the barrier to wait for this many bytes too.
__device__ void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Starts TMA on the box at (x, y, z) of a tensor, whose axes count from the innermost.
__device__ void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5}], [%2];"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}

// Starts TMA in its im2col mode: for a run of positions from `at`, a box of channels under kernel offset (r, s).
__device__ void load_patches(u32 to, const TensorMap& map, u32 barrier, int channel, Corner at, int r, int s) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(at.col), "r"(at.row), "r"(at.image),
                    "h"((unsigned short)s), "h"((unsigned short)r) : "memory");
}

// The multiplication itself is the host's WGMMA macro, since it must name every one of its registers.
__device__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending>
__device__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory"); }

// Stops the compiler from reading an accumulator before the wait.
__device__ void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
