// What a compiled kernel may ask of the software chip. Nothing here is a template, so the library is built only once.
#pragma once
#include <cstdint>

namespace chip {

constexpr bool ISA_9_1 = PTO_ISA >= 91;  // build.py names the release of pto-isa that PyPTO is made for

enum class Type { F32, F16, BF16, I64, I32, U32, I16, U16, I8, U8 };
enum class Buffer { Vec, Mat, Left, Right, Acc, Bias, Scaling };  // UB, L1, L0A, L0B, L0C, and two small tables
enum class Order { Rows, Columns, ColumnStrips, RowStrips };      // a strip is 32 bytes wide (NZ) or high (ZN)
enum class Op {
    Add, Sub, Mul, Div, Max, Min, Remainder, Fmod, LeakyRelu, Shl, Shr, Pow,
    Abs, Exp, Log, Sqrt, Rsqrt, Recip,
    And, Or, Xor, Not,  // these work on the bits of any type
};
enum class Round { CAST_NONE, CAST_RINT, CAST_ROUND, CAST_FLOOR, CAST_CEIL, CAST_TRUNC, CAST_ODD };
enum class Compare { EQ, NE, LT, LE, GT, GE };
enum class Pad : int64_t { Null, Zero, Max, Min };  // or the bits of a double
enum class Pick { P0101, P1010, P0001, P0010, P0100, P1000, P1111 };

// All that the C++ type of a tile says. There is one constant for each type.
struct Form {
    Buffer buffer;
    Type type;
    Order order;
    int rows, cols;
    Pad pad;
    bool padded_to_fractal;  // in L1, padding ends with the last valid block of 16 rows
    bool fixed;    // its valid shape is whole at compile time
    bool compact;  // its pitch follows its valid shape
};

struct Tile {
    const Form *form;
    uint64_t address;  // `local` plus its offset, whichever buffer it is in
    int rows, cols;    // the valid shape
    bool k_aligned;    // an fp32 left operand's rows are padded to 16 elements, not 8
};

// A part of a tensor in global memory.
struct Global {
    Type type;
    bool strips;  // the NZ format
    uint64_t address;
    int64_t shape[5], stride[5];
};

// What happens to a matmul's sums on their way out of the cube.
struct Finish {
    bool relu;
    uint64_t scale;      // for all columns, or 0
    const Tile *scales;  // for each column, or null
};

extern char *local;  // the vector buffer, which PyPTO's headers also read and write through pointers

void at(int site);  // the generated code is about to make its call of this number
void refuse(const char *what);
float widen(Type, uint16_t bits);
uint16_t narrow(Type, float value);

// pipes.cpp
void set_flag(int from, int to, int event);
void wait_flag(int from, int to, int event);
void barrier(int pipe);

// transfers.cpp
void copy_in(const void *dst, const void *src, int bursts, int64_t length, uint32_t src_gap, int dst_gap);
void copy_out(const void *dst, const void *src, int bursts, int64_t length, int src_gap, uint32_t dst_gap);
void load(const Tile &dst, const Global &src);
void store(const Global &dst, const Tile &src, bool add, Finish);

// arithmetic.cpp
void convert(const Tile &dst, const Tile &src, Round, bool saturate = true);
void unary(Op, const Tile &dst, const Tile &src);
void binary(Op, const Tile &dst, const Tile &a, const Tile &b);
void with_scalar(Op, const Tile &dst, const Tile &src, double scalar);
void from_scalar(Op, const Tile &dst, double scalar, const Tile &src);
void add_multiple(const Tile &dst, const Tile &src, double factor);
void quantize(const Tile &dst, const Tile &src, const Tile &scales, const Tile *offsets);
void dequantize(const Tile &dst, const Tile &src, const Tile &scales, const Tile &offsets);
void with_column(Op, const Tile &dst, const Tile &a, const Tile &b);
void with_row(Op, const Tile &dst, const Tile &a, const Tile &row);
void partial(Op, const Tile &dst, const Tile &a, const Tile &b);
void exclusive_or(const Tile &dst, const Tile &a, const Tile *b, double scalar, const Tile &scratch);
void prelu(const Tile &dst, const Tile &src, const Tile &slopes, const Tile &scratch);
void reduce_rows(Op, const Tile &dst, const Tile &src, const Tile *scratch);
void reduce_columns(Op, const Tile &dst, const Tile &src, const Tile *scratch);
void compare(Compare, const Tile &dst, const Tile &a, const Tile *b, double scalar);

// places.cpp
void find(Op, bool along_rows, const Tile *values, const Tile &places, const Tile &src);
void keep_better(Op, const Tile &values, const Tile &a, const Tile &b, const Tile &places, const Tile &a_places,
                 const Tile &b_places);

// repeats.cpp
void require_whole_rows(const Tile &dst, const Tile &src, bool has_scalar);
void require_short_steps(const Tile &dst, const Tile &src);
void require_whole_padding(const Tile &dst, const Tile &src);

// shuffles.cpp
void scribble(const Tile &scratch, int rows, int64_t pitch, int64_t length);  // in bytes, which become undefined
void move(const Tile &dst, const Tile &src);
void fill(const Tile &dst, double value);
void fill_pad(const Tile &dst, const Tile &src);
void count_from(const Tile &dst, double start, int step);
void triangle(const Tile &dst, bool upper, int diagonal);
void repeat_column(const Tile &dst, const Tile &src);
void repeat_row(const Tile &dst, const Tile &src);
void transpose(const Tile &dst, const Tile &src, const Tile &scratch);
void select(const Tile &dst, const Tile &bits, const Tile &a, const Tile &b, const Tile &scratch);
void select_scalar(const Tile &dst, const Tile &bits, const Tile &a, double scalar, const Tile &scratch);
void pick(Pick, const Tile &dst, const Tile &src);
void gather(const Tile &dst, const Tile &src, const Tile &index, const Tile &scratch);
void scatter(const Tile &dst, const Tile &src, const Tile &index);

// sorting.cpp
void sort_32(const Tile &dst, const Tile &src, const Tile &index, const Tile &scratch);
void merge_runs(const Tile &dst, const Tile &src, int run);
void merge_lists(const Tile &dst, const Tile &scratch, const Tile *lists, int count);

// cube.cpp
void extract(const Tile &dst, const Tile &src, int row, int col, Finish);
void insert(const Tile &dst, const Tile &src, int row, int col, Finish);
void matmul(const Tile &c, const Tile &a, const Tile &b, const Tile *bias, bool accumulate);

}  // namespace chip
