// What the library's files share. They are compiled as one, in any order.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "chip.h"

namespace chip {

enum Pipe { S, V, M, MTE1, MTE2, MTE3, FIX, PIPES };
enum Access : uint8_t { Read, Write, Accumulate };

constexpr int BLOCK = 32;  // the bytes that the chip moves and aligns as one
inline int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
inline bool is_float(Type type) { return type <= Type::BF16; }
inline int size_of(Type type) {
    static constexpr int sizes[] = {4, 2, 2, 8, 4, 4, 2, 2, 1, 1};
    return sizes[int(type)];
}
inline int size_of(const Tile &tile) { return size_of(tile.form->type); }
inline bool same_shape(const Tile &a, const Tile &b) { return a.rows == b.rows && a.cols == b.cols; }
inline bool is_empty(const Tile &tile) { return tile.rows <= 0 || tile.cols <= 0; }

template <class To, class From>
To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Every byte has a doubt beside it, which is 0 if its value is well defined. Computing with undefined bytes is no
// fault, since the chip does so in every padded tile. It is a fault only if the doubt reaches an argument.
// A doubt is the site that first used such a byte, or UNUSED and the byte's undefined bits if none has yet.
using Doubt = uint16_t;
constexpr Doubt UNUSED = 0xff00, UNWRITTEN = UNUSED | 0xff;

struct Span {
    char *data;
    Doubt *doubts;
    Span operator+(int64_t bytes) const { return {data + bytes, doubts + bytes}; }
};

// Bytes of the library's own, for what an instruction holds while it works.
struct Held {
    std::vector<char> data;
    std::vector<Doubt> doubts;
    explicit Held(int64_t count) : data(count), doubts(count) {}
    Span span() { return {data.data(), doubts.data()}; }
};

inline void copy(Span to, Span from, int64_t count) {
    memmove(to.data, from.data, count);
    memmove(to.doubts, from.doubts, count * sizeof(Doubt));
}
inline void spoil(Span to, int64_t count, Doubt doubt = UNWRITTEN) {
    memset(to.data, 0xff, count);
    std::fill_n(to.doubts, count, doubt);
}
inline Doubt any_of(const Doubt *doubts, int64_t count) {
    Doubt most = 0;
    for (int64_t i = 0; i < count; i++) most = std::max(most, doubts[i]);
    return most;
}

// findings.cpp. findings.py has a fix for each kind.
extern int site;  // which of the generated code's calls is running, from 1
[[noreturn]] void fault(const char *kind, const std::string &problem, int other_site = 0);
inline Doubt blame(Doubt doubt) { return doubt >= UNUSED ? std::min<int>(site, UNUSED - 1) : doubt; }
void check_time();
void start_clock();

// numbers.cpp. Values are worked on as doubles. One in doubt is a NaN that carries the doubt, through any arithmetic.
using Row = std::vector<double>;
inline double in_doubt(Doubt doubt) { return bit_cast<double>(uint64_t(0x7ff8) << 48 | uint64_t(doubt) << 29); }
inline Doubt doubt_of(double x) { return x == x ? 0 : Doubt(bit_cast<uint64_t>(x) >> 29); }
template <class Value> void decode(Type, Span from, Value *to, int64_t count);
void encode(Type, const double *from, Span to, int64_t count, Round = Round::CAST_RINT, bool saturate = false);
double to_integer(double, Round);

// pipes.cpp
void issue(Pipe);  // starts an instruction: the accesses that follow are that pipe's
Pipe running_pipe();
void handshake(Pipe from, Pipe to);
void order_access(Buffer, int64_t start, int64_t count, Access);
void reset_pipes(Buffer, int64_t used);
void require_flags_consumed();

// buffers.cpp. Offsets and counts are in bytes for `touch`, and in elements for the rest.
constexpr int BUFFERS = 7;
constexpr int64_t CAPACITY[BUFFERS] = {192 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10, 1 << 10, 2 << 10};
constexpr const char *BUFFER_NAMES[BUFFERS] = {"the vector buffer", "L1", "L0A", "L0B", "L0C", "the bias table",
                                               "the scale table"};
Span touch(Buffer, int64_t start, int64_t count, Access);
Span touch(const Tile &, int64_t offset, int64_t count, Access);
void reset_buffers();
Row read(const Tile &, int64_t offset, int64_t count);
void write(const Tile &, int64_t offset, const Row &, Round = Round::CAST_RINT, bool saturate = false);
inline int64_t row_start(const Tile &t, int64_t row) { return t.form->order == Order::Rows ? row * t.form->cols : row; }
inline Row read_row(const Tile &tile, int row, int count) { return read(tile, row_start(tile, row), count); }
inline void write_row(const Tile &tile, int row, const Row &values) { write(tile, row_start(tile, row), values); }

// memory.cpp
struct Region {
    std::string name;
    char *data;
    int64_t size;
    int64_t place;  // among all memory. Arguments that share memory overlap here, though not in their addresses.
    Doubt *doubts;
    char *written;  // for an argument, 1 for each byte that the launch has written
    bool was_read = false;  // whether the launch used what an argument held before
};
extern std::vector<Region> regions;  // the arguments, and then these two
inline Region &workspace() { return regions.end()[-2]; }
inline Region &spill_area() { return regions.back(); }
bool is_global(uint64_t address);
void read_global(uint64_t address, Span to, int64_t count, Access = Read);
void write_global(uint64_t address, Span from, int64_t count, Access = Write);
void prepare_spill_area(int64_t start, int64_t size);
void require_defined_arguments();

// races.cpp. Tasks are numbered in the order in which they run, from 0 in each batch.
extern int task;
void log_access(const Region &, int64_t start, int64_t count, Access);
void require_no_race(const std::vector<std::vector<int>> &predecessors);

// scalar.cpp
void require_defined_scalars();

// transfers.cpp and cube.cpp
void store_bytes(Type, uint64_t address, Span from, int64_t count, bool add);
void load_matrix(const Tile &dst, const Global &src);
void pad_matrix(const Tile &);
void store_sums(const Global &dst, const Tile &src, bool add, Finish);

}  // namespace chip
