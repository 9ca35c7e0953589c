// The types that PyPTO's headers build their operands from. Each is a plain descriptor for the library.
#pragma once
#include "dialect.h"

namespace pto {

using TileType = chip::Buffer;
using RoundMode = chip::Round;
using CmpMode = chip::Compare;
using PadValue = chip::Pad;
using MaskPattern = chip::Pick;
enum class BLayout { RowMajor, ColMajor };
enum class SLayout { NoneBox, RowMajor, ColMajor };
enum class Layout { ND, NZ, MX_A_ND, MX_A_DN, MX_B_ND, MX_B_DN };
enum class CompactMode { Null, Normal, RowAlignedPadding };
enum class SaturationMode { ON, OFF };
enum class AtomicType { AtomicNone, AtomicAdd };
enum class ReluPreMode { NoRelu, NormalRelu };
enum class AccToVecMode { SingleModeVec0, SingleModeVec1 };
struct TileConfig {
    static constexpr int alignedSize = 32, fractalABSize = 512, fractalCSize = 1024;
};
struct MrgSortExecutedNumList {};

template <class T>
constexpr chip::Type type_of() {
    using chip::Type;
    if (std::is_same_v<T, float>) return Type::F32;
    if (std::is_same_v<T, half>) return Type::F16;
    if (std::is_same_v<T, bfloat16_t>) return Type::BF16;
    if (sizeof(T) == 8) return Type::I64;
    if (std::is_signed_v<T>) return sizeof(T) == 4 ? Type::I32 : sizeof(T) == 2 ? Type::I16 : Type::I8;
    return sizeof(T) == 4 ? Type::U32 : sizeof(T) == 2 ? Type::U16 : Type::U8;
}

constexpr chip::Order order_of(BLayout outer, SLayout inner) {
    if (inner == SLayout::NoneBox) return outer == BLayout::RowMajor ? chip::Order::Rows : chip::Order::Columns;
    return outer == BLayout::ColMajor ? chip::Order::ColumnStrips : chip::Order::RowStrips;
}

template <TileType buffer, class T, int H, int W, BLayout outer = BLayout::RowMajor, int validH = H, int validW = W,
          SLayout inner = SLayout::NoneBox, int fractal = 512, PadValue pad = PadValue::Null,
          CompactMode compact = CompactMode::Null>
struct Tile : chip::Tile {
    using DType = T;
    static constexpr int Rows = H, Cols = W;
    static constexpr TileType Loc = buffer;
    static constexpr bool isRowMajor = outer == BLayout::RowMajor;
    static constexpr int RowStride = outer == BLayout::RowMajor ? W : 1;
    static constexpr int ColStride = outer == BLayout::RowMajor ? 1 : H;
    static constexpr chip::Form FORM = {
        buffer, type_of<T>(), order_of(outer, inner), H, W, pad, compact == CompactMode::RowAlignedPadding,
        validH == H && validW == W, compact == CompactMode::Normal,
    };

    int RowMaskInternal, ColMaskInternal;  // the valid shape again, which some of PyPTO's headers read by these names

    Tile(int h = validH, int w = validW) : chip::Tile{&FORM, 0, validH < 0 ? h : validH, validW < 0 ? w : validW} {
        RowMaskInternal = rows, ColMaskInternal = cols;
    }
    int GetValidRow() const { return rows; }
    int GetValidCol() const { return cols; }
    T *data() const { return (T *)address; }
    T GetValue(size_t i) const { return data()[i]; }
    void SetValue(size_t i, T value) { data()[i] = value; }
    void SetKAligned(bool on) { k_aligned = on; }
    void ResetMadMode() {}
    void SetMadTF32Mode(RoundMode) { chip::refuse("TF32 matmul, which belongs to later chips"); }
};

#define CUBE_TILE(name, buffer)                            \
    template <class T, int H, int W, int h = H, int w = W> \
    using name = Tile<TileType::buffer, T, H, W, BLayout::ColMajor, h, w, SLayout::RowMajor>;
CUBE_TILE(TileLeft, Left) CUBE_TILE(TileLeftCompact, Left) CUBE_TILE(TileLeftScaleCompact, Left)
CUBE_TILE(TileRight, Right) CUBE_TILE(TileRightCompact, Right) CUBE_TILE(TileRightScaleCompact, Right)
CUBE_TILE(TileAcc, Acc)

// Five numbers. The constructor gives those that are -1 in the type, in order.
#define FIVE_NUMBERS(name)                                                                    \
    template <int64_t A = -1, int64_t B = -1, int64_t C = -1, int64_t D = -1, int64_t E = -1> \
    struct name {                                                                             \
        int64_t at[5] = {A, B, C, D, E};                                                      \
        name(int64_t a = 0, int64_t b = 0, int64_t c = 0, int64_t d = 0, int64_t e = 0) {     \
            int64_t given[] = {a, b, c, d, e}, *next = given;                                 \
            for (int64_t &number : at) number = number == -1 ? *next++ : number;              \
        }                                                                                     \
    };
FIVE_NUMBERS(Shape) FIVE_NUMBERS(Stride)

template <class T, class Sizes, class Strides, Layout layout = Layout::ND>
struct GlobalTensor : chip::Global {
    using DType = T;
    GlobalTensor(T *data, const Sizes &sizes = {}, const Strides &strides = {})
        : chip::Global{type_of<T>(), layout == Layout::NZ, (uint64_t)data} {
        for (int i = 0; i < 5; i++) shape[i] = sizes.at[i], stride[i] = strides.at[i];
    }
};

}  // namespace pto
