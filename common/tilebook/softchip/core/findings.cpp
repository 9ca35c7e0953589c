// A run ends at its first fault, which is kept for findings.py to word.
#include <sys/time.h>

#include <csetjmp>
#include <csignal>

#include "core.h"

namespace chip {

int site;

static struct Finding {
    const char *kind, *problem;
    int site, other_site;
} finding;
static std::jmp_buf way_out;  // the generated code is built without exceptions
static volatile sig_atomic_t out_of_time;
static double task_seconds;

void at(int number) { site = number; }

void fault(const char *kind, const std::string &problem, int other_site) {
    finding = {kind, strdup(problem.c_str()), site, other_site};
    std::longjmp(way_out, 1);
}

void refuse(const char *what) { fault("unsupported", what); }

static void set_timer(double seconds) {
    itimerval timer = {{}, {time_t(seconds), suseconds_t(std::fmod(seconds, 1) * 1e6)}};
    setitimer(ITIMER_PROF, &timer, nullptr);  // CPU time, so that a busy machine raises no alarm
}

void start_clock() { out_of_time = false, set_timer(task_seconds); }

void check_time() {
    if (out_of_time) fault("endless", "its task had not ended after " + std::to_string(int(task_seconds)) + " s");
}

// Runs `work`, and gives its first fault, or null. No task in it may take more than `seconds`.
extern "C" const Finding *chip_attempt(void (*work)(), double seconds) {
    task_seconds = seconds, finding = {};
    auto before = std::signal(SIGPROF, [](int) { out_of_time = true; });
    if (!setjmp(way_out)) work();
    set_timer(0);
    std::signal(SIGPROF, before);
    return finding.kind ? &finding : nullptr;
}

}  // namespace chip
