// Loads and stores between global memory and tiles that lie in rows. cube.cpp has those of tiles in strips.
#include "core.h"

namespace chip {

constexpr int MOST_BURSTS = 4095;

// A transfer is one burst for each row of the global tensor's shape, as long as the tile's valid width. In the buffer
// each burst starts on a block, so a tile that is narrower than a block is not laid out as its type says.
template <class F>
static void each_burst(const Tile &tile, const Global &g, F f) {
    int64_t size = size_of(tile), length = tile.cols * size, plane = 0;
    int64_t local_pitch = round_up(length, BLOCK) + (tile.form->cols - tile.cols) * size / BLOCK * BLOCK;
    int64_t global_pitch = length + uint32_t((g.stride[3] - g.shape[4]) * size);
    if (length <= 0) return;
    if (tile.form->buffer == Buffer::Mat && tile.form->rows > 1 && length % BLOCK)
        fault("limit", "it spills rows of " + std::to_string(length) + " bytes from L1, which moves only whole blocks");
    if (g.shape[3] > MOST_BURSTS)
        fault("limit", "it moves " + std::to_string(g.shape[3]) + " rows at once, and the chip can move 4,095");
    for (int64_t i = 0; i < g.shape[0]; i++)
        for (int64_t j = 0; j < g.shape[1]; j++)
            for (int64_t k = 0; k < g.shape[2]; k++, plane += g.shape[3] * tile.form->cols * size) {
                uint64_t address = g.address + (i * g.stride[0] + j * g.stride[1] + k * g.stride[2]) * size;
                for (int64_t row = 0; row < g.shape[3]; row++)
                    f(plane + row * local_pitch, address + row * global_pitch, length);
            }
}

static void load_burst(const Tile &dst, int64_t offset, uint64_t address, int64_t length) {
    int64_t whole = round_up(length, BLOCK);
    Span to = touch(dst, offset, whole, Write);
    read_global(address, to, length);
    spoil(to + length, whole - length);  // the rest of the last block is lost
}

void store_bytes(Type type, uint64_t address, Span from, int64_t count, bool add) {
    if (!add) return write_global(address, from, count);
    Held sum(count);
    Row old(count / size_of(type)), more(old.size());
    read_global(address, sum.span(), count, Accumulate);
    decode(type, sum.span(), old.data(), old.size()), decode(type, from, more.data(), more.size());
    for (size_t i = 0; i < old.size(); i++) old[i] += more[i];
    encode(type, old.data(), sum.span(), old.size());
    write_global(address, sum.span(), count, Accumulate);
}

void load(const Tile &dst, const Global &src) {
    issue(MTE2);
    if (dst.form->buffer == Buffer::Mat && dst.form->order == Order::ColumnStrips) return load_matrix(dst, src);
    if (src.strips) refuse("load of an NZ tensor into the vector buffer");
    each_burst(dst, src, [&](int64_t at, uint64_t address, int64_t length) { load_burst(dst, at, address, length); });
}

void store(const Global &dst, const Tile &src, bool add, Finish finish) {
    if (src.form->buffer == Buffer::Acc) return store_sums(dst, src, add, finish);
    if (dst.strips) refuse("store from the vector buffer into an NZ tensor");
    issue(MTE3);
    each_burst(src, dst, [&](int64_t offset, uint64_t address, int64_t length) {
        store_bytes(dst.type, address, touch(src, offset, length, Read), length, add);
    });
}

static const Form RAW_BYTES = {Buffer::Vec, Type::U8};

void copy_in(const void *dst, const void *src, int bursts, int64_t length, uint32_t src_gap, int dst_gap) {
    issue(MTE2);
    int64_t pitch = round_up(length, BLOCK) + dst_gap * BLOCK;
    for (int i = 0; i < bursts; i++)
        load_burst({&RAW_BYTES, (uint64_t)dst}, i * pitch, (uint64_t)src + i * (length + src_gap), length);
}

void copy_out(const void *dst, const void *src, int bursts, int64_t length, int src_gap, uint32_t dst_gap) {
    issue(MTE3);
    int64_t pitch = round_up(length, BLOCK) + src_gap * BLOCK;
    for (int i = 0; i < bursts; i++) {
        Span from = touch({&RAW_BYTES, (uint64_t)src}, i * pitch, length, Read);
        write_global((uint64_t)dst + i * (length + dst_gap), from, length);
    }
}

}  // namespace chip
