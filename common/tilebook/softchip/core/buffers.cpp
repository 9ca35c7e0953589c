// A core's buffers. Every task finds them undefined.
#include <sys/mman.h>

#include "core.h"

namespace chip {

constexpr int64_t SHARE = 1 << 20;  // each buffer's part of `local`

// Below 4 GiB, since PyPTO's headers align pointers into the vector buffer with masks of 32 bits.
static char *map_low() {
    for (uintptr_t at = 1 << 30; at >> 32 == 0; at += 1 << 26) {
        void *got = mmap((void *)at, BUFFERS * SHARE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (got == (void *)at) return (char *)got;
        munmap(got, BUFFERS * SHARE);
    }
    abort();
}

char *local = map_low();
static Doubt local_doubts[BUFFERS * SHARE];
static int64_t used[BUFFERS];  // past this, a buffer has not been touched in this task

Span touch(Buffer buffer, int64_t start, int64_t count, Access access) {
    int which = int(buffer);
    Span whole = Span{local, local_doubts} + which * SHARE;
    if (count <= 0) return whole;
    if (start < 0 || start + count > CAPACITY[which])
        fault("buffer", std::string("it ") + (access == Read ? "reads" : "writes") + " bytes " + std::to_string(start) +
                            " to " + std::to_string(start + count) + " of " + BUFFER_NAMES[which] + ", which has " +
                            std::to_string(CAPACITY[which]));
    if (int64_t &end = used[which]; start + count > end) spoil(whole + end, start + count - end), end = start + count;
    order_access(buffer, start, count, access);
    return whole + start;
}

Span touch(const Tile &tile, int64_t offset, int64_t count, Access access) {
    int64_t start = tile.address - (uint64_t)local;
    if (start % BLOCK && count > 0 && running_pipe() != S)
        fault("alignment", "its tile starts at byte " + std::to_string(start) + " of " +
                               BUFFER_NAMES[int(tile.form->buffer)] + ", which is no multiple of 32");
    return touch(tile.form->buffer, start + offset, count, access);
}

void reset_buffers() {
    for (int which = 0; which < BUFFERS; which++) reset_pipes(Buffer(which), used[which]), used[which] = 0;
}

Row read(const Tile &tile, int64_t offset, int64_t count) {
    Row values(std::max<int64_t>(count, 0));
    int size = size_of(tile);
    decode(tile.form->type, touch(tile, offset * size, count * size, Read), values.data(), values.size());
    return values;
}

void write(const Tile &tile, int64_t offset, const Row &values, Round mode, bool saturate) {
    int size = size_of(tile);
    Span to = touch(tile, offset * size, values.size() * size, Write);
    encode(tile.form->type, values.data(), to, values.size(), mode, saturate);
}

}  // namespace chip
