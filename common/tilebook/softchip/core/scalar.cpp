// The scalar unit. PyPTO's headers gather, scatter and read indices through plain pointers. build.py has g++ call the
// functions below before each such access, so that these are checked like an instruction's.
#include "core.h"

namespace chip {

constexpr int64_t NEAR_THE_BUFFER = 1 << 29;  // nothing else of ours lies this close to `local`

// A doubt cannot be followed through registers. These loops copy, so it goes to whatever is written next.
static Doubt carried;

void require_defined_scalars() {
    if (!carried) return;
    site = carried, carried = 0;
    fault("unwritten", "it takes an index or a scalar from bytes that nothing has written");
}

static void on_chip_access(uint64_t address, int64_t size, Access access) {
    issue(S);
    Held global(size);
    Span bytes = is_global(address) ? global.span() : touch(Buffer::Vec, address - (uint64_t)local, size, access);
    if (access == Read) {
        if (is_global(address)) read_global(address, bytes, size);
        carried = carried ?: blame(any_of(bytes.doubts, size));
        return;
    }
    std::fill_n(bytes.doubts, size, carried), carried = 0;
    if (is_global(address)) write_global(address, bytes, size);  // the value itself arrives after this returns
}

static inline void scalar_access(uint64_t address, int64_t size, Access access) {
    check_time();
    if (is_global(address) || address - (uint64_t)local + NEAR_THE_BUFFER < 2 * NEAR_THE_BUFFER)
        on_chip_access(address, size, access);
}

#define WATCH(size)                                                                             \
    void __asan_load##size##_noabort(uint64_t address) { scalar_access(address, size, Read); } \
    void __asan_store##size##_noabort(uint64_t address) { scalar_access(address, size, Write); }

extern "C" {
WATCH(1) WATCH(2) WATCH(4) WATCH(8) WATCH(16)
void __asan_loadN_noabort(uint64_t address, int64_t size) { scalar_access(address, size, Read); }
void __asan_storeN_noabort(uint64_t address, int64_t size) { scalar_access(address, size, Write); }
void __asan_handle_no_return() {}
}

}  // namespace chip
