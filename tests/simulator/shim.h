// Runs the shipped kernels on the host. Blocks run one after another, and each thread of a block is a fiber.
// It stands in for ptx.cuh too, following the PTX manual's fragment layouts.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <utility>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static
#define __expf __builtin_expf
#define sqrtf __builtin_sqrtf
#define fabsf __builtin_fabsf
#define expm1f __builtin_expm1f
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define atanf __builtin_atanf
// CUDA has these for floats and doubles. <cmath> has too, but is slow to compile.
#define OVERLOADED(name) \
    template <class... More> float name(float x, More... more) { return __builtin_##name##f(x, more...); } \
    template <class... More> double name(double x, More... more) { return __builtin_##name(x, more...); }
OVERLOADED(sqrt) OVERLOADED(pow) OVERLOADED(fabs) OVERLOADED(exp) OVERLOADED(expm1) OVERLOADED(log) OVERLOADED(log1p)
OVERLOADED(tanh) OVERLOADED(atan) OVERLOADED(sin) OVERLOADED(cos) OVERLOADED(floor)

typedef unsigned int u32;
struct Dim { int x, y, z; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) uint4 { u32 x, y, z, w; };
static Dim threadIdx, blockIdx, blockDim, gridDim;
static char* dynamic_shared;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T atomicAdd(T* to, T value) { return (*to += value) - value; }
template <class T> T __ldcg(const T* from) { return *from; }
static void __threadfence() {}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
static u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
static float widen(unsigned short bits) { return __uint_as_float((u32)bits << 16); }

// ---- Fibers and barriers

struct PendingCopy { char* to; const void* from; int group; };
struct Fiber { ucontext_t context; Dim index; bool done; int turns, groups, queued; PendingCopy copies[64]; char stack[1 << 15]; };
struct Meeting { int waiting, round; };
static Fiber* fibers;
static ucontext_t scheduler;
static int current, alive;
static long progress;
static Meeting block_meeting, named_meeting, warp_meetings[32];
static u32 posts[32][2][32][6];  // what each lane shows its warp; two sets, used in turn

static void yield() { swapcontext(&fibers[current].context, &scheduler); }
static void meet(Meeting& meeting, const int& count) {
    const int round = meeting.round;
    for (progress++, meeting.waiting++; meeting.round == round;)
        if (meeting.waiting >= count) meeting.waiting = 0, meeting.round++;
        else yield();
}
static void __syncthreads() { meet(block_meeting, alive); }
static void __syncwarp() { meet(warp_meetings[current / 32], 32); }
template <int threads> void sync_first() { meet(named_meeting, threads); }

static auto& exchange(const void* mine, int bytes) {
    auto& board = posts[current / 32][fibers[current].turns++ % 2];
    memcpy(board[current % 32], mine, bytes);
    __syncwarp();
    return board;
}
template <class T> T __shfl_sync(u32, T value, int lane) { memcpy(&value, exchange(&value, sizeof(T))[lane], sizeof(T)); return value; }
template <class T> T __shfl_xor_sync(u32 mask, T value, int bits) { return __shfl_sync(mask, value, current % 32 ^ bits); }

// ---- ptx.cuh

static u32 shared_address(const void* pointer) { return (const char*)pointer - dynamic_shared; }
static u32 narrow(float value) {
    const u32 bits = __builtin_bit_cast(u32, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
static u32 pack(float low, float high) { return narrow(low) | narrow(high) << 16; }
static void atomic_add_two(float* to, float first, float second) { to[0] += first, to[1] += second; }

// A copy spoils its target at once and lands as late as it may, so a missing wait or barrier gives NaN.
static void copy_async(u32 to, const void* from, bool valid) {
    static const uint4 zeros = {};
    Fiber& self = fibers[current];
    memset(dynamic_shared + to, 0xFF, 16);
    self.copies[self.queued++] = {dynamic_shared + to, valid ? from : &zeros, self.groups};
}
static void commit_copies() { fibers[current].groups++; }
template <int pending> void wait_copies() {
    Fiber& self = fibers[current];
    int kept = 0;
    for (int i = 0; i < self.queued; i++)
        if (self.copies[i].group < self.groups - pending) *(uint4*)self.copies[i].to = *(const uint4*)self.copies[i].from;
        else self.copies[kept++] = self.copies[i];
    self.queued = kept;
}

template <bool transposed> void load_matrices(u32* to, u32 row) {
    auto& rows = exchange(dynamic_shared + row, 16);
    const int group = current % 32 / 4, pair = current % 4;
    auto at = [&](int matrix, int r, int c) { return rows[8 * matrix + r][c / 2] >> 16 * (c % 2) & 0xFFFF; };
    for (int m = 0; m < 4; m++) to[m] = transposed ? at(m, 2 * pair, group) | at(m, 2 * pair + 1, group) << 16 : rows[8 * m + group][pair];
}
static void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
    const u32 mine[] = {a, b, c, d};
    auto& lanes = exchange(mine, 16);
    for (int pair = 0; pair < 4; pair++) ((u32*)(dynamic_shared + row))[pair] = lanes[current % 8 * 4 + pair][current % 32 / 8];
}
static void multiply_add(float* sum, const u32* a, const u32* b) {
    const u32 mine[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    auto& lanes = exchange(mine, 24);
    for (int i = 0; i < 4; i++) {
        const int row = current % 32 / 4 + 8 * (i / 2), column = 2 * (current % 4) + i % 2;
        for (int k = 0; k < 16; k++) {
            const u32 left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + 2 * (k / 8)], right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
            sum[i] += widen(left >> 16 * (k % 2)) * widen(right >> 16 * (k % 2));
        }
    }
}

// ---- Launching

template <class T> T argument(void* address) { T value; memcpy(&value, address, sizeof(T)); return value; }
template <class... Args, size_t... i> void call(void (*kernel)(Args...), void** args, std::index_sequence<i...>) {
    kernel(argument<Args>(args[i])...);
}
template <class... Args> void call(void (*kernel)(Args...), void** args) { call(kernel, args, std::index_sequence_for<Args...>()); }
template <class... Args> bool sizes_match(void (*)(Args...), const int* sizes) { return ((sizeof(Args) == *sizes++) && ...); }

static void (*body)(void**);
static void** arguments;
static void run_fiber() { body(arguments), fibers[current].done = true, alive--, progress++; }

// Returns 0, or 1 if the threads of a block wait for each other for ever.
static int run_grid(void (*kernel)(void**), Dim grid, Dim block, void** args, char* shared, int shared_bytes, bool cooperative) {
    const int threads = block.x * block.y * block.z;
    if (!fibers) fibers = (Fiber*)calloc(1024, sizeof(Fiber));
    body = kernel, arguments = args, gridDim = grid, blockDim = block, dynamic_shared = shared;
    for (int b = 0; b < grid.x * grid.y * grid.z; b++) {
        blockIdx = {b % grid.x, b / grid.x % grid.y, b / grid.x / grid.y}, alive = threads;
        memset(shared, 0xFF, shared_bytes);
        for (int t = 0; t < threads; t++) {
            Fiber& fiber = fibers[t];
            threadIdx = fiber.index = {t % block.x, t / block.x % block.y, t / block.x / block.y};
            if (!cooperative) { kernel(args), alive--; continue; }
            fiber.done = false, fiber.turns = fiber.groups = fiber.queued = 0;
            getcontext(&fiber.context);
            fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack}, fiber.context.uc_link = &scheduler;
            makecontext(&fiber.context, run_fiber, 0);
        }
        while (alive) {
            const long at_start = progress;
            for (int warp = 0; warp < threads; warp += 32)  // each warp gets as far ahead as it can
                for (long before = -1; before != progress;) {
                    before = progress;
                    for (current = warp; current < min(warp + 32, threads); current++)
                        if (!fibers[current].done) threadIdx = fibers[current].index, swapcontext(&scheduler, &fibers[current].context);
                }
            if (progress == at_start) return 1;
        }
    }
    return 0;
}
