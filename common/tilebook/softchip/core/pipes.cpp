// A core's pipes run side by side, and only flags and barriers order them. Here each instruction runs at once, and
// vector clocks tell whether the chip would have been sure to run it after the ones that it depends on.
#include <array>
#include <map>

#include "core.h"

namespace chip {

constexpr const char *PIPE_NAMES[] = {"scalar", "vector", "cube", "L1", "load", "store", "cube's store"};

using Clock = std::array<int, PIPES>;  // how many of each pipe's instructions are known to have ended
struct History {                       // of one block of a buffer
    int writer, written;
    Clock read;
};
static History histories[BUFFERS][(512 << 10) / BLOCK];
static Clock clocks[PIPES];
static std::map<std::array<int, 3>, Clock> flags;  // those that are set, by their two pipes and their event
static Pipe current;

static void learn(Clock &clock, const Clock &other) {
    for (int pipe = 0; pipe < PIPES; pipe++) clock[pipe] = std::max(clock[pipe], other[pipe]);
}

static std::string flag_name(const std::array<int, 3> &flag) {
    auto [from, to, event] = flag;
    return "flag " + std::to_string(event) + " from the " + PIPE_NAMES[from] + " pipe to the " + PIPE_NAMES[to] + " pipe";
}

void issue(Pipe pipe) {
    check_time();
    if (pipe != S) require_defined_scalars();
    current = pipe;
    learn(clocks[pipe], clocks[S]);  // the scalar unit issues everything
    clocks[pipe][pipe]++;
}

Pipe running_pipe() { return current; }

void set_flag(int from, int to, int event) {
    auto [flag, is_new] = flags.insert({{from, to, event}, clocks[from]});
    if (!is_new) fault("flag", "it sets " + flag_name(flag->first) + " while that is still set, which can hang a core");
    learn(flag->second, clocks[S]);
}

void wait_flag(int from, int to, int event) {
    auto flag = flags.find({from, to, event});
    if (flag == flags.end())
        fault("flag", "its task never ends: it waits for " + flag_name({from, to, event}) + ", which nothing has set");
    learn(clocks[to], flag->second);
    flags.erase(flag);
}

// Some instructions use event 0 within themselves.
void handshake(Pipe from, Pipe to) { set_flag(from, to, 0), wait_flag(from, to, 0); }

void barrier(int pipe) {
    if (pipe == PIPES) for (const Clock &clock : clocks) learn(clocks[S], clock);
}

static void hazard(Buffer buffer, Access access, int other, const char *doing) {
    fault("hazard", std::string("the ") + PIPE_NAMES[current] + " pipe " + (access == Read ? "reads" : "writes") +
                        " bytes of " + BUFFER_NAMES[int(buffer)] + " that the " + PIPE_NAMES[other] +
                        " pipe may still be " + doing);
}

void order_access(Buffer buffer, int64_t start, int64_t count, Access access) {
    const Clock now = clocks[current];
    const Pipe pipe = current;
    History *block = &histories[int(buffer)][start / BLOCK], *last = &histories[int(buffer)][(start + count - 1) / BLOCK];
    for (; block <= last; block++) {
        if (block->written > now[block->writer]) hazard(buffer, access, block->writer, "writing");
        if (access == Read) {
            block->read[pipe] = now[pipe];
            continue;
        }
        for (int other = V; other < PIPES; other++)
            if (block->read[other] > now[other]) hazard(buffer, access, other, "reading");
        *block = {pipe, now[pipe], {}};
    }
}

void reset_pipes(Buffer buffer, int64_t used) {
    std::fill_n(histories[int(buffer)], round_up(used, BLOCK) / BLOCK, History{});
    std::fill_n(clocks, PIPES, Clock{});
    flags.clear();
}

void require_flags_consumed() {
    if (!flags.empty())
        fault("flag", "its task ends with " + flag_name(flags.begin()->first) + " still set, for the next task to meet");
}

}  // namespace chip
