// Two tasks race if they touch the same bytes, one of them writes, and no chain of waits leads from one to the other.
// Every access of a batch is logged, so the answer does not depend on the order in which the tasks happened to run.
#include <map>

#include "core.h"

namespace chip {

int task;

struct Use {  // `times` runs of bytes, `pitch` apart
    int64_t start, length, pitch;
    int times, task, site;
    Access access;
    const Region *region;
    int64_t end() const { return start + length; }
};
using Clashes = std::map<int, std::map<int, std::pair<Use, Use>>>;  // by the later task, and then the earlier one

static std::vector<Use> uses;

void log_access(const Region &region, int64_t start, int64_t count, Access access) {
    start += region.place;
    if (!uses.empty()) {
        Use &last = uses.back();
        if (last.task == task && last.site == site && last.access == access && last.region == &region) {
            if (last.times == 1 && start == last.end()) return void(last.length += count);
            if (last.times == 1 && count == last.length) last.pitch = start - last.start;
            if (count == last.length && start == last.start + last.times * last.pitch) return void(last.times++);
        }
    }
    uses.push_back({start, count, 0, 1, task, site, access, &region});
}

// Each run of bytes, in order of address. Most reads are of tensors that the batch never writes, and are left out.
static std::vector<Use> runs_that_may_clash() {
    std::vector<bool> is_written(regions.size()), matters(regions.size());
    for (const Use &use : uses) if (use.access != Read) is_written[use.region - regions.data()] = true;
    for (size_t i = 0; i < regions.size(); i++)
        for (size_t j = 0; j < regions.size(); j++) {
            const Region &a = regions[i], &b = regions[j];
            if (is_written[j] && a.place < b.place + b.size && b.place < a.place + a.size) matters[i] = true;
        }
    std::vector<Use> runs;
    for (Use use : uses)
        for (int i = 0; matters[use.region - regions.data()] && i < use.times; i++, use.start += use.pitch)
            runs.push_back(use);
    std::sort(runs.begin(), runs.end(), [](const Use &a, const Use &b) { return a.start < b.start; });
    return runs;
}

static Clashes find_clashes() {
    Clashes clashes;
    std::vector<Use> reads, writes;  // those that may reach as far as the run in hand
    auto meet = [&](std::vector<Use> &open, const Use &use) {
        auto has_ended = [&](const Use &other) { return other.end() <= use.start; };
        open.erase(std::remove_if(open.begin(), open.end(), has_ended), open.end());
        for (const Use &other : open) {
            if (other.task == use.task || (other.access == Accumulate && use.access == Accumulate)) continue;
            const Use &earlier = other.task < use.task ? other : use, &later = other.task < use.task ? use : other;
            clashes[later.task].try_emplace(earlier.task, earlier, later);
        }
    };
    for (const Use &use : runs_that_may_clash()) {
        meet(writes, use);
        if (use.access != Read) meet(reads, use);
        (use.access == Read ? reads : writes).push_back(use);
    }
    return clashes;
}

static void report_race(Use a, Use b) {
    if (a.access == Read) std::swap(a, b);
    std::string other = b.region == a.region ? "" : " as " + b.region->name + ", which shares its memory";
    site = a.site;
    fault(a.region == &workspace() ? "temporary" : "race",
          "it writes byte " + std::to_string(std::max(a.start, b.start) - a.region->place) + " of " + a.region->name +
              " while another task may be " + (b.access == Read ? "reading" : "writing") + " it" + other,
          b.site);
}

void require_no_race(const std::vector<std::vector<int>> &predecessors) {
    std::vector<int> reached_from(predecessors.size(), -1);
    for (auto &[later, unordered] : find_clashes()) {
        std::vector<int> reached = {later};
        for (size_t i = 0; i < reached.size() && !unordered.empty(); i++)
            for (int before : predecessors[reached[i]]) {
                if (reached_from[before] == later || unordered.empty() || before < unordered.begin()->first) continue;
                reached_from[before] = later;
                reached.push_back(before);
                unordered.erase(before);
            }
        if (!unordered.empty()) report_race(unordered.begin()->second.first, unordered.begin()->second.second);
    }
    uses.clear();
}

}  // namespace chip
