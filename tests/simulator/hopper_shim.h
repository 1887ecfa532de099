// Stands in for hopper.cuh: what the barriers, TMA and wgmma mean, without swizzling or asynchrony.
// So it checks the geometry, the ring of stages and the epilogue, but not descriptors' bits or memory ordering.

struct __align__(64) TensorMap { const unsigned short* base; int pitch, unused, sides[4], box, low[2], high[2], stride[2]; char rest[64]; };

struct Barrier { unsigned char count, pending, phase; int bytes; };
static Barrier& barrier_at(u32 address) { return *(Barrier*)(dynamic_shared + address); }
static void barrier_update(u32 address, int arrivals, int bytes) {
    Barrier& b = barrier_at(address);
    b.pending -= arrivals, b.bytes += bytes, progress++;
    if (!b.pending && !b.bytes) b.pending = b.count, b.phase ^= 1;
}
static void barrier_init(u32 address, unsigned char count) { barrier_at(address) = {count, count, 0, 0}; }
static void barrier_arrive(u32 address) { barrier_update(address, 1, 0); }
static void barrier_expect(u32 address, int bytes) { barrier_update(address, 1, bytes); }
static void barrier_wait(u32 address, int parity) { while (barrier_at(address).phase == parity) yield(); }
static void show_barriers_to_tma() {}

static void load_row(u32 to, const TensorMap& map, int x, int y, int z, int n) {
    const int* sides = map.sides;
    const bool inside = y >= 0 && y < sides[1] && z >= 0 && z < sides[2] && n < sides[3];
    for (int i = 0; i < 64; i++)
        ((unsigned short*)(dynamic_shared + to))[i] = inside && x + i < sides[0] ? map.base[((n * sides[2] + z) * sides[1] + y) * map.pitch + x + i] : 0;
}
static void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
    for (int row = 0; row < map.box; row++) load_row(to + 128 * row, map, x, y + row, z, 0);
    barrier_update(barrier, 0, -128 * map.box);
}
static void load_patches(u32 to, const TensorMap& map, u32 barrier, int channel, Corner at, int r, int s) {
    for (int row = 0; row < map.box; row++) {
        load_row(to + 128 * row, map, channel, at.col + s, at.row + r, at.image);
        if ((at.col += map.stride[0]) < map.sides[1] + map.high[0]) continue;
        at.col = map.low[0];
        if ((at.row += map.stride[1]) >= map.sides[2] + map.high[1]) at.row = map.low[1], at.image++;
    }
    barrier_update(barrier, 0, -128 * map.box);
}

static float operand_at(u64 descriptor, bool transposed, int index, int k) {
    const u32 offset = transposed ? index / 64 * 8192 + k * 128 + index % 64 * 2 : index * 128 + k * 2;
    return widen(*(unsigned short*)(dynamic_shared + (descriptor & 0x3FFF) * 16 + offset));
}
#undef WGMMA
static void WGMMA(float* sum, u64 a, u64 b, bool keep) {
    for (int i = 0; i < TILE_N / 2; i++) {
        const int row = current / 32 % 4 * 16 + current % 32 / 4 + 8 * (i / 2 % 2), column = 8 * (i / 4) + 2 * (current % 4) + i % 2;
        if (!keep) sum[i] = 0;
        for (int k = 0; k < 16; k++) sum[i] += operand_at(a, PASS == WEIGHT_GRAD, row, k) * operand_at(b, PASS != INPUT_GRAD, column, k);
    }
}
static void wgmma_begin() {}
static void wgmma_commit() {}
template <int pending> void wgmma_wait() { __syncwarp(); }
static void pin(float&) {}
