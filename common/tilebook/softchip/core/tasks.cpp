// PyPTO's own scheduler runs first, on the host, and we keep what it would send to the cores. Then the tasks run.
#include <dlfcn.h>

#include <fstream>
#include <map>
#include <queue>
#include <sstream>
#include <unordered_map>

#include "core.h"
#include "tilefwk/aikernel_data.h"
#include "tilefwk/core_func_data.h"

namespace chip {
using namespace npu::tile_fwk;

using Code = void (*)(CoreFuncParam *, int64_t spill_area, int64_t *, void *);
struct Leaf {  // one kind of task
    Code code;
    int first_site;
};
struct Task {
    uint32_t id;
    const Leaf *leaf;  // null for a hub, which only gathers waits
    std::vector<uint32_t> successors;
};
struct Batch {  // the scheduler ends one before it starts the next
    uint64_t task_count;  // without the hubs
    std::vector<DynFuncData> iterations;
    std::vector<Task> tasks;
};
struct StartArguments : DevStartArgsBase {  // the head of a structure that the wheel has no header for
    uint64_t workspace;
};
constexpr int HUB = 4;  // among PyPTO's types of core
constexpr uint64_t ADDRESS_BITS = (uint64_t(1) << 63) - 1;

static std::unordered_map<uint64_t, Leaf> leaves;  // by PyPTO's hash
static std::map<uint64_t, Batch> batches;
static std::string task_list;
static std::vector<DevTensorData> its_tensors;  // the scheduler works on copies of its own
static uint64_t its_workspace;

// The scheduler shows each batch before it sends it, and reuses its tables afterwards.
static void inspect(void *, void *, DeviceTask *sent) {
    auto *header = *(DynFuncHeader **)(sent + 1);
    Batch &batch = batches[header->seqNo] = {sent->coreFunctionCnt};
    auto keep = [](uint64_t *from, uint64_t n) { return std::copy_n(from, n, new uint64_t[n]) - n; };
    for (uint32_t i = 0; i < header->funcNum; i++) {
        DynFuncData &data = batch.iterations.emplace_back(header->At(i));
        data.exprTbl = keep(data.exprTbl, data.exprNum);
        data.rawTensorAddr = keep(data.rawTensorAddr, data.rawTensorAddrSize);
        auto &start = *static_cast<StartArguments *>(data.startArgs);
        its_tensors.assign(start.devTensorList, start.devTensorList + start.inputTensorSize);
        its_workspace = start.workspace;
    }
}

static uint64_t our_address(uint64_t its_address) {
    its_address &= ADDRESS_BITS;
    for (size_t i = 0; i < its_tensors.size(); i++)
        if (uint64_t offset = its_address - its_tensors[i].address; offset < uint64_t(regions[i].size))
            return (uint64_t)regions[i].data + offset;
    return (uint64_t)workspace().data + (its_address - its_workspace);
}

static void use_our_memory(DynFuncData &data) {
    for (uint64_t i = 0; i < data.rawTensorAddrSize; i++) data.rawTensorAddr[i] = our_address(data.rawTensorAddr[i]);
    data.workspaceAddr += (uint64_t)workspace().data - its_workspace;
}

// The columns are the batch, the task, three that we skip, its leaf's index and hash, its type of core, some more, and
// then its successors, under the last heading.
static void read_task_list() {
    std::ifstream file(task_list);
    std::string line;
    std::getline(file, line);
    int before_successors = std::count(line.begin(), line.end(), ',');
    while (std::getline(file, line)) {
        std::replace(line.begin(), line.end(), ',', ' ');
        std::istringstream fields(line);
        uint64_t batch, hash, core;
        std::string skipped;
        Task next;
        fields >> batch >> next.id >> skipped >> skipped >> skipped >> skipped >> hash >> core;
        for (int column = 8; column < before_successors; column++) fields >> skipped;
        if (!fields || file.eof()) fault("scheduler", "its list of tasks is cut short");
        if (core != HUB && !leaves.count(hash)) refuse("tasks that run on the chip's CPU");
        next.leaf = core == HUB ? nullptr : &leaves[hash];
        for (uint32_t id; fields >> id;) next.successors.push_back(id);
        batches[batch].tasks.push_back(std::move(next));
    }
    for (auto &[number, batch] : batches)
        if (std::count_if(batch.tasks.begin(), batch.tasks.end(), [](Task &t) { return t.leaf; }) != batch.task_count)
            fault("scheduler", "its list of tasks is not what it sent");
}

static void run_task(const Task &next, DynFuncData &data) {
    CoreFuncParam tables = {&data, &data.opAttrs[data.opAtrrOffsets[TaskID(next.id)]], data.exprTbl, next.id, nullptr};
    site = next.leaf->first_site;
    prepare_spill_area(data.stackWorkSpaceAddr - its_workspace, data.stackWorkSpaceSize);
    reset_buffers(), start_clock();
    next.leaf->code(&tables, (int64_t)spill_area().data, nullptr, nullptr);
    require_defined_scalars(), require_flags_consumed();
}

// The latest task that is ready goes first. That is as legal as the order of the source, and far less kind.
static void run_batch(Batch &batch) {
    for (DynFuncData &data : batch.iterations) use_our_memory(data);
    int count = batch.tasks.size();
    std::unordered_map<uint32_t, int> places;
    std::vector<int> waits(count);
    for (int i = 0; i < count; i++) places[batch.tasks[i].id] = i;
    for (const Task &each : batch.tasks) for (uint32_t id : each.successors) waits[places.at(id)]++;
    std::priority_queue<int> ready;
    for (int i = 0; i < count; i++) if (!waits[i]) ready.push(i);

    std::vector<std::vector<int>> waited_for(count), predecessors;  // by place, and by turn
    for (task = 0; !ready.empty(); task++) {
        int place = ready.top();
        ready.pop();
        const Task &next = batch.tasks[place];
        if (next.leaf) run_task(next, batch.iterations[FuncID(next.id)]);
        predecessors.push_back(std::move(waited_for[place]));
        for (uint32_t id : next.successors) {
            waited_for[places[id]].push_back(task);
            if (!--waits[places[id]]) ready.push(places[id]);
        }
    }
    if (task < count) site = 0, fault("endless", std::to_string(count - task) + " tasks wait for each other in a circle");
    require_no_race(predecessors);
}

extern "C" {

void chip_add_leaf(uint64_t hash, Code code, int first_site) { leaves[hash] = {code, first_site}; }

// Call this before the scheduler runs. It will write its tasks to the file `path`.
void chip_watch_scheduler(const char *path) {
    task_list = path;
    auto watch = (int (*)(void *, void *))dlsym(RTLD_DEFAULT, "PyptoKernelCtrlServerRegisterTaskInspector");
    watch((void *)inspect, nullptr);
}

// For chip_attempt.
void chip_run_tasks() {
    read_task_list();
    for (auto &[number, batch] : batches) run_batch(batch);
    require_defined_arguments();
}

}  // extern "C"
}  // namespace chip
