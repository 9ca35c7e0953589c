// The tile instructions, under the names and at the path that PyPTO's headers expect. Each calls the library.
#pragma once
#include "tiles.h"

#define PTO_INST inline

namespace pto {

using In = const chip::Tile &;
using Memory = const chip::Global &;
using chip::Op;

// Addresses, loads and stores.
template <class = void> void TASSIGN(chip::Tile &tile, uint64_t address) { tile.address = address; }
inline void TASSIGN(chip::Global &tensor, const void *address) { tensor.address = (uint64_t)address; }
inline void TLOAD(In dst, Memory src) { chip::load(dst, src); }
template <class = void, class = void, AtomicType atomic = AtomicType::AtomicNone,
          ReluPreMode relu = ReluPreMode::NoRelu>
void TSTORE(Memory dst, In src, uint64_t scale = 0) {
    chip::store(dst, src, atomic == AtomicType::AtomicAdd, {relu != ReluPreMode::NoRelu, scale});
}
template <class, class, class, AtomicType atomic, ReluPreMode relu>
void TSTORE_FP(Memory dst, In src, In scales) {
    chip::store(dst, src, atomic == AtomicType::AtomicAdd, {relu != ReluPreMode::NoRelu, 0, &scales});
}

// Arithmetic. A scalar is first rounded to the tile's type. The template argument asks for a precision.
#define UNARY(name, op) template <auto = 0> void name(In dst, In src) { chip::unary(Op::op, dst, src); }
#define BINARY(name, how, op) template <auto = 0> void name(In dst, In a, In b) { chip::how(Op::op, dst, a, b); }
#define SCALAR(name, op)         \
    template <auto = 0, class T> \
    void name(In dst, const T &src, typename T::DType x) { chip::with_scalar(Op::op, dst, src, x); }
#define ELEMENTWISE(NAME, op) BINARY(T##NAME, binary, op) SCALAR(T##NAME##S, op)
#define ARITHMETIC(NAME, op) ELEMENTWISE(NAME, op) BINARY(TROWEXPAND##NAME, with_column, op)
#define OF_ROWS(name, op) \
    inline void name(In dst, In src, In scratch) { chip::reduce_rows(Op::op, dst, src, &scratch); }
#define OF_COLUMNS(name, op) inline void name(In dst, In src) { chip::reduce_columns(Op::op, dst, src, nullptr); }

UNARY(TABS, Abs) UNARY(TEXP, Exp) UNARY(TLOG, Log) UNARY(TNOT, Not)
UNARY(TSQRT, Sqrt) UNARY(TRSQRT, Rsqrt) UNARY(TRECIP, Recip)
ARITHMETIC(ADD, Add) ARITHMETIC(SUB, Sub) ARITHMETIC(MUL, Mul) ARITHMETIC(DIV, Div)
ARITHMETIC(MAX, Max) ARITHMETIC(MIN, Min)
ELEMENTWISE(REM, Remainder) ELEMENTWISE(FMOD, Fmod) ELEMENTWISE(SHL, Shl) ELEMENTWISE(SHR, Shr)
ELEMENTWISE(AND, And) ELEMENTWISE(OR, Or) SCALAR(TLRELU, LeakyRelu)
OF_ROWS(TROWSUM, Add) OF_ROWS(TROWPROD, Mul) OF_ROWS(TROWMAX, Max) OF_ROWS(TROWMIN, Min)
OF_COLUMNS(TCOLPROD, Mul) OF_COLUMNS(TCOLMAX, Max) OF_COLUMNS(TCOLMIN, Min)
inline void TCOLSUM(In dst, In src, In scratch, bool) { chip::reduce_columns(Op::Add, dst, src, &scratch); }
BINARY(TPARTADD, partial, Add) BINARY(TPARTMUL, partial, Mul)
BINARY(TPARTMAX, partial, Max) BINARY(TPARTMIN, partial, Min)
inline void TXOR(In dst, In a, In b, In scratch) { chip::exclusive_or(dst, a, &b, 0, scratch); }
template <class T>
void TXORS(In dst, const T &a, typename T::DType x, In scratch) { chip::exclusive_or(dst, a, nullptr, x, scratch); }
inline void TPRELU(In dst, In src, In slopes, In scratch) { chip::prelu(dst, src, slopes, scratch); }
inline void TROWEXPANDEXPDIF(In dst, In a, In column) { chip::with_column(Op::Sub, dst, a, column), TEXP(dst, dst); }
inline void TCOLEXPANDEXPDIF(In dst, In a, In row) { chip::with_row(Op::Sub, dst, a, row), TEXP(dst, dst); }
// Wrapping takes a scratch tile. Without one an integer saturates, whichever mode is asked for.
inline void TCVT(In dst, In src, RoundMode mode, SaturationMode = {}) { chip::convert(dst, src, mode); }
inline void TCMP(In dst, In a, In b, CmpMode mode) { chip::compare(mode, dst, a, &b, 0); }
template <class T>
void TCMPS(In dst, const T &a, typename T::DType x, CmpMode mode) { chip::compare(mode, dst, a, nullptr, x); }

// Filling and moving.
template <class T> void TEXPANDS(const T &dst, typename T::DType x) { chip::fill(dst, x); }
template <class T, class, int descending>
void TCI(In dst, double start) { chip::count_from(dst, start, descending ? -1 : 1); }
template <class, int upper> void TTRI(In dst, int diagonal) { chip::triangle(dst, upper, diagonal); }
template <class = void, class = void, AccToVecMode = AccToVecMode::SingleModeVec0>
void TMOV(In dst, In src) { chip::move(dst, src); }
inline void TROWEXPAND(In dst, In src) { chip::repeat_column(dst, src); }
inline void TCOLEXPAND(In dst, In src) { chip::repeat_row(dst, src); }
inline void TTRANS(In dst, In src, In scratch) { chip::transpose(dst, src, scratch); }
inline void TFILLPAD(In dst, In src) { chip::fill_pad(dst, src); }
inline void TFILLPAD_EXPAND(In dst, In src) { chip::fill_pad(dst, src); }
inline void TSEL(In dst, In bits, In a, In b, In scratch) { chip::select(dst, bits, a, b, scratch); }
template <class, class, MaskPattern pattern> void TGATHER(In dst, In src) { chip::pick(pattern, dst, src); }
inline void TGATHER(In dst, In src, In index, In scratch) { chip::gather(dst, src, index, scratch); }
inline void TSCATTER(In dst, In src, In index) { chip::scatter(dst, src, index); }

// Sorting. PyPTO names the tiles' types in the template arguments.
inline void TSORT32(In dst, In src, In index, In scratch) { chip::sort_32(dst, src, index, scratch); }
inline void TMRGSORT(In dst, In src, int run) { chip::merge_runs(dst, src, run); }
template <class... Lists>
void merge(In dst, In scratch, const Lists &...each) {
    chip::Tile lists[] = {each...};
    chip::merge_lists(dst, scratch, lists, sizeof...(each));
}
template <class, class, class, class, bool>
void TMRGSORT(In dst, MrgSortExecutedNumList &, In scratch, In a, In b) { merge(dst, scratch, a, b); }
template <class, class, class, class, class, bool>
void TMRGSORT(In dst, MrgSortExecutedNumList &, In scratch, In a, In b, In c) { merge(dst, scratch, a, b, c); }
template <class, class, class, class, class, class, bool>
void TMRGSORT(In dst, MrgSortExecutedNumList &, In scratch, In a, In b, In c, In d) { merge(dst, scratch, a, b, c, d); }

// The cube.
#define WINDOW(name, how)                                                      \
    template <class = void, class = void, ReluPreMode relu = ReluPreMode::NoRelu> \
    void name(In dst, In src, int row, int col) {                              \
        chip::how(dst, src, row, col, {relu != ReluPreMode::NoRelu});          \
    }                                                                          \
    template <class, class, ReluPreMode relu>                                  \
    void name(In dst, In src, uint64_t scale, int row, int col) {              \
        chip::how(dst, src, row, col, {relu != ReluPreMode::NoRelu, scale});   \
    }                                                                          \
    template <class, class, class, ReluPreMode relu>                           \
    void name##_FP(In dst, In src, In scales, int row, int col) {              \
        chip::how(dst, src, row, col, {relu != ReluPreMode::NoRelu, 0, &scales}); \
    }
WINDOW(TEXTRACT, extract) WINDOW(TINSERT, insert)
inline void TMATMUL(In c, In a, In b) { chip::matmul(c, a, b, nullptr, false); }
inline void TMATMUL_ACC(In c, In, In a, In b) { chip::matmul(c, a, b, nullptr, true); }
inline void TMATMUL_BIAS(In c, In a, In b, In bias) { chip::matmul(c, a, b, &bias, false); }

}  // namespace pto

#if PTO_ISA >= 91
#include "isa-9.1.h"
#endif

// force_combine_axis still brings two older reductions. They take pointers and sizes, and know no valid shape.
namespace TileOp {

#define OLDER_REDUCTION(name, op)                                                                      \
    template <class T, int A, int B, int H, int W, int D1, int D2, int D3, int S1, int S2, int S3, int> \
    void name(T *to, T *from, T *) {                                                                   \
        pto::Tile<pto::TileType::Vec, T, H, 1, pto::BLayout::ColMajor> dst;                            \
        pto::Tile<pto::TileType::Vec, T, H, S3> src;                                                   \
        for (int i = 0; i < A * B; i++) {                                                              \
            dst.address = uint64_t(to + (i / B * D1 + i % B) * D2 * D3);                               \
            src.address = uint64_t(from + (i / B * S1 + i % B) * S2 * S3);                             \
            chip::reduce_rows(chip::Op::op, dst, src, nullptr);                                        \
        }                                                                                              \
    }
OLDER_REDUCTION(Trowsumsinglecombine, Add) OLDER_REDUCTION(Trowmaxsinglecombine, Max)

}  // namespace TileOp
