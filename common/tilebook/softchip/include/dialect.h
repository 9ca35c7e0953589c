// The device compiler's dialect of C++: its keywords, its types, and the few intrinsics that PyPTO's headers call.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <limits>
#include <type_traits>

#include "chip.h"

#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __DAV_V220
#define __TILE_FWK_AICORE__ 1
#define SUPPORT_TILE_TENSOR

template <chip::Type type>
struct Float16 {
    uint16_t bits;
    Float16() = default;
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
    Float16(T value) : bits(chip::narrow(type, value)) {}
    operator float() const { return chip::widen(type, bits); }
    // Written out, so that scalar.cpp sees the read before the write.
    void operator=(Float16 other) { bits = other.bits; }
};
using half = Float16<chip::Type::F16>;
using bfloat16_t = Float16<chip::Type::BF16>;
using float16_t = half;
using float32_t = float;
using std::max, std::min;

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
enum mem_dsb_t { DSB_ALL, DSB_DDR, DSB_UB };
enum { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE, CACHELINE_OUT };

using chip::set_flag, chip::wait_flag;
inline void pipe_barrier(int pipe) { chip::barrier(pipe); }
#define get_imm(offset) (chip::local + (offset))

// The generated code still calls these older copies when a reshape goes through memory.
#define RAW_COPIES(bits)                                                                                               \
    inline void copy_gm_to_ubuf_align_b##bits(void *to, void *from, int, int n, int length, int, int, uint32_t a,      \
                                              uint32_t b) {                                                            \
        chip::copy_in(to, from, n, length, a, b);                                                                      \
    }                                                                                                                  \
    inline void copy_ubuf_to_gm_align_b##bits(void *to, void *from, int, int n, int length, int, int, uint32_t a,      \
                                              uint32_t b) {                                                            \
        chip::copy_out(to, from, n, length, a, b);                                                                     \
    }
RAW_COPIES(8) RAW_COPIES(16) RAW_COPIES(32)

// Memory is always up to date here, so there is no cache to flush.
template <class... A> void dcci(A...) {}
template <class... A> void dsb(A...) {}

// Older copies that 0.2.0 no longer emits name these, and g++ wants each name declared.
#define REFUSED(name) template <class... A> void name(A &&...) { chip::refuse(#name); }
REFUSED(set_vector_mask) REFUSED(copy_ubuf_to_gm) REFUSED(set_atomic_add) REFUSED(set_atomic_f32)
REFUSED(set_atomic_f16) REFUSED(set_atomic_bf16) REFUSED(set_atomic_s32) REFUSED(set_atomic_s16) REFUSED(set_atomic_s8)
