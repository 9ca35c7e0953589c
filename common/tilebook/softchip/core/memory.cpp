// Global memory. Each argument lies alone in a wide stretch of addresses, so a stray access is known to be its.
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core.h"

namespace chip {

constexpr int64_t MOST_SPILLED = 1 << 26;

std::vector<Region> regions;
static char *arena;
static int64_t stretch, arena_size;
static bool arguments_in_doubt;            // until then their doubts are all 0, and take no memory
static int64_t spills_start, spills_end;  // where the chip would have the spill area, within the workspace
static int64_t spilled;                    // how far this task has written its own

static char *map(void *at, int64_t size, int protection, int file = -1, int64_t offset = 0) {
    int how = (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    void *got = mmap(at, std::max<int64_t>(size, 1), protection, how, file, offset);
    return got == MAP_FAILED ? nullptr : (char *)got;
}

// `file` holds `size` bytes of arguments, and then as many marks of what is written. See memory.py.
// Returns false if the addresses cannot be had.
extern "C" bool chip_map(int file, int64_t size, int count, const char **names, const int64_t *places,
                         const int64_t *sizes, int64_t workspace_size) {
    constexpr int BOTH = PROT_READ | PROT_WRITE;
    if (arena) munmap(arena, arena_size);
    regions.clear(), arguments_in_doubt = false;
    rlimit addresses;
    getrlimit(RLIMIT_AS, &addresses);
    stretch = round_up(std::max({size, workspace_size, MOST_SPILLED}) / 3 * 4 + 1, MOST_SPILLED);
    if (addresses.rlim_cur == RLIM_INFINITY) stretch = std::max(stretch, int64_t(1) << 32);
    arena = map(nullptr, arena_size = (count + 2) * stretch, PROT_NONE);
    char *marks = map(nullptr, 2 * size, BOTH, file);
    auto *doubts = (Doubt *)map(nullptr, (size + workspace_size + MOST_SPILLED) * sizeof(Doubt), BOTH);
    if (!arena || !marks || !doubts) return false;
    auto next = [] { return arena + regions.size() * stretch + stretch / 8; };
    for (int i = 0; i < count; i++) {
        int64_t place = places[i], skipped = place % getpagesize();
        char *page = map(next(), skipped + sizes[i], BOTH, file, place - skipped);
        if (!page) return false;
        std::string name = std::string("`") + names[i] + "`";
        regions.push_back({name, page + skipped, sizes[i], place, doubts + place, marks + size + place});
    }
    regions.push_back({"the workspace", map(next(), workspace_size, BOTH), workspace_size, size, doubts + size});
    size += workspace_size;
    regions.push_back({"the room for spills", map(next(), MOST_SPILLED, BOTH), MOST_SPILLED, size, doubts + size});
    return workspace().data && spill_area().data;
}

extern "C" bool chip_was_read(int argument) { return regions[argument].was_read; }

bool is_global(uint64_t address) { return address - (uint64_t)arena < uint64_t(arena_size); }

// Each core has its own room for the tiles that do not fit its buffers, and a task finds nothing of use there.
void prepare_spill_area(int64_t start, int64_t size) {
    spills_start = start, spills_end = start + size;
    spill_area().size = std::min(size, MOST_SPILLED);
    std::fill_n(spill_area().doubts, spilled, 0), spilled = 0;
}

static Region &locate(uint64_t address, int64_t count, Access access) {
    auto it_does = [&] { return std::string(access == Read ? "it reads " : "it writes "); };
    if (!is_global(address)) fault("outside", it_does() + "an address that belongs to no tensor");
    Region &region = regions[(address - (uint64_t)arena) / stretch];
    int64_t start = address - (uint64_t)region.data, past = start + count - region.size;
    if (start < 0 || past > 0)
        fault("outside", it_does() + std::to_string(start < 0 ? -start : past) + " bytes " +
                             (start < 0 ? "before the start of " : "past the end of ") + region.name + ", which has " +
                             std::to_string(region.size));
    if (&region == &workspace() && start < spills_end && start + count > spills_start && spills_start < spills_end)
        fault("temporary", it_does() + "a temporary tensor where the cores keep their spilled tiles");
    if (&region != &spill_area()) log_access(region, start, count, access);
    return region;
}

// The workspace and the spill area hold their doubts inverted, so that memory fresh from the system is UNWRITTEN.
void read_global(uint64_t address, Span to, int64_t count, Access access) {
    if (count <= 0) return;
    Region &region = locate(address, count, access);
    int64_t start = address - (uint64_t)region.data;
    const Doubt *doubts = region.doubts + start, unwritten = blame(UNWRITTEN);
    memcpy(to.data, region.data + start, count);
    if (!region.written) {
        for (int64_t i = 0; i < count; i++) to.doubts[i] = doubts[i] ? Doubt(~doubts[i]) : unwritten;
        return;
    }
    if (arguments_in_doubt) std::copy_n(doubts, count, to.doubts);
    else std::fill_n(to.doubts, count, 0);
    region.was_read = region.was_read || memchr(region.written + start, 0, count);
}

void write_global(uint64_t address, Span from, int64_t count, Access access) {
    if (count <= 0) return;
    Region &region = locate(address, count, access);
    int64_t start = address - (uint64_t)region.data;
    Doubt *doubts = region.doubts + start;
    memcpy(region.data + start, from.data, count);
    if (!region.written) {
        for (int64_t i = 0; i < count; i++) doubts[i] = ~blame(from.doubts[i]);
        if (&region == &spill_area()) spilled = std::max(spilled, start + count);
        return;
    }
    memset(region.written + start, 1, count);
    arguments_in_doubt = arguments_in_doubt || any_of(from.doubts, count);
    if (arguments_in_doubt) for (int64_t i = 0; i < count; i++) doubts[i] = blame(from.doubts[i]);
}

void require_defined_arguments() {
    for (const Region &region : regions) {
        if (!region.written || !arguments_in_doubt) continue;
        Doubt *end = region.doubts + region.size, *first = std::find_if(region.doubts, end, [](Doubt d) { return d; });
        if (first == end) continue;
        site = *first;
        int64_t count = end - first - std::count(first, end, 0);
        fault("unwritten", "it uses bytes that nothing has written, and " + std::to_string(count) + " bytes of " +
                               region.name + " depend on them, the first at byte " +
                               std::to_string(first - region.doubts));
    }
}

}  // namespace chip
