// libcuda, as far as the back end uses it. These variables describe the machine:
//
//   EMULATED_GPUS    the architectures, such as "86,90"; empty for none. The default is one sm_86.
//   EMULATED_MEMORY  MiB a GPU; 4096 by default.
//   EMULATED_DRIVER  the newest CUDA that the driver runs; 13000 by default.
//   EMULATED_CALLS   a file that gets a line for each call.
//   EMULATED_UNEVEN  if set, every algorithm that cuBLASLt offers splits its sums.
//   EMULATED_FAULT   if set, the tensor cores compute wrongly.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr size_t PAGE = 4096, ALIGNMENT = 256;
constexpr int OUT_OF_MEMORY = 2, NO_DEVICE = 100, UNKNOWN = 999;

// It ends within ALIGNMENT of a page that cannot be touched, and lies between bytes that must stay poisoned.
struct Allocation {
    Gpu* gpu;
    size_t size;
    char *mapping, *end;
};

struct Function {
    Gpu* gpu;
    void* library;
    std::string name;
    const Entry* entry = nullptr;
    unsigned shared_limit = 48 << 10;
    bool loaded = true;
};

struct Event {
    Gpu* gpu;
    std::shared_ptr<Stream> stream;
    size_t count = 0;
};

std::mutex lock;
bool broken;
std::vector<Gpu> gpus;
thread_local Gpu* current;
std::map<uintptr_t, Allocation> allocations;
std::map<uintptr_t, size_t> pinned;
std::map<void*, std::shared_ptr<Stream>> streams;
const char* kernel_name;

const char* setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }
size_t total_bytes() { return atol(setting("EMULATED_MEMORY", "4096")) << 20; }
int shared_limit(const Gpu& gpu) { return (gpu.architecture == 80 ? 163 : gpu.architecture == 90 ? 227 : 99) << 10; }

void note(const char* call) {
    static FILE* const calls = getenv("EMULATED_CALLS") ? fopen(getenv("EMULATED_CALLS"), "a") : nullptr;
    if (calls) fprintf(calls, "%s\n", call);
}

Gpu& gpu_at(int device) {
    require(device >= 0 && device < (int)gpus.size(), "no such device");
    return gpus[device];
}

bool is_pinned(const void* address) {
    const auto after = pinned.upper_bound((uintptr_t)address);
    return after != pinned.begin() && (uintptr_t)address < std::prev(after)->first + std::prev(after)->second;
}

void require_untouched_borders(uintptr_t address) {
    const auto& [start, allocation] = *std::prev(allocations.upper_bound(address));
    const auto poisoned = [](const char* from, const char* to) { return std::all_of(from, to, [](char c) { return c == '\xff'; }); };
    require(poisoned((char*)start - ALIGNMENT, (char*)start) && poisoned((char*)start + allocation.size, allocation.end),
            "write outside an allocation");
}

// An access far out of range is a segmentation fault, and a misaligned one an illegal instruction.
void report_crash(int number) {
    if (kernel_name)
        dprintf(2, "emulator: %s in %s, block %u,%u, thread %u\n", number == SIGILL ? "misaligned access" : "bad address",
                kernel_name, blockIdx.x, blockIdx.y, threadIdx.x);
    signal(number, SIG_DFL);
}

void run_kernel(const Function& function, const Launch& shape, std::vector<std::vector<uint64_t>>& values) {
    require(function.loaded, "the module was unloaded before its kernel ran");
    std::vector<void*> arguments;
    std::vector<uintptr_t> addresses;
    for (auto& value : values) {
        if (function.entry->parameters[arguments.size()].is_pointer && value[0]) addresses.push_back(value[0]);
        arguments.push_back(value.data());
    }
    try {
        for (uintptr_t address : addresses) require_device_memory(*function.gpu, address, 0);
        static unsigned launches;
        kernel_name = function.name.c_str();
        launch(shape, Order(launches++ % 3), [&] { function.entry->call(arguments.data()); });
        kernel_name = nullptr;
        for (uintptr_t address : addresses) require_untouched_borders(address);
    } catch (const std::runtime_error& error) {
        throw std::runtime_error(function.name + ": " + error.what());
    }
}

void queue_copy(void* stream, uintptr_t to, Gpu* target, uintptr_t from, Gpu* source, size_t bytes) {
    stream_of(stream).pending.push_back([=] {
        if (target) require_device_memory(*target, to, bytes);
        if (source) require_device_memory(*source, from, bytes);
        memcpy((void*)to, (const void*)from, bytes);
    });
}

}  // namespace

void Stream::run_until(size_t count) {
    for (; done < count; done++, pending.pop_front()) pending.front()();
}

Gpu& current_gpu() {
    require(current, "no context is bound to this thread");
    return *current;
}

Stream& stream_of(void* handle) {
    require(streams.contains(handle), "not a live stream");
    require(streams[handle]->gpu == &current_gpu(), "the stream belongs to another context");
    return *streams[handle];
}

void require_device_memory(const Gpu& gpu, uintptr_t address, size_t bytes) {
    const auto after = allocations.upper_bound(address);
    require(after != allocations.begin(), "not device memory");
    const auto& [start, allocation] = *std::prev(after);
    require(address + bytes <= start + allocation.size, "a range passes the end of its allocation");
    require(allocation.gpu == &gpu, "the memory belongs to another GPU");
}

int guarded(const char* name, int failure, const std::function<void()>& body) {
    const std::lock_guard held(lock);
    note(name);
    try {
        if (!broken) body();
    } catch (const std::runtime_error& error) {
        dprintf(2, "emulator: %s: %s\n", name, error.what());
        broken = true;
    }
    return broken ? failure : 0;
}

#define DRIVER(...) return guarded(__func__, UNKNOWN, [&] { __VA_ARGS__; })

extern "C" {

int cuInit(unsigned) {
    static std::once_flag once;
    std::call_once(once, [] {
        for (char* list = (char*)setting("EMULATED_GPUS", "86"); *list; list += *list == ',') gpus.push_back({(int)strtol(list, &list, 10)});
        signal(SIGSEGV, report_crash);
        signal(SIGILL, report_crash);
    });
    return gpus.empty() ? NO_DEVICE : 0;
}

int cuDriverGetVersion(int* version) { DRIVER(*version = atoi(setting("EMULATED_DRIVER", "13000"))); }
int cuDeviceGetCount(int* count) { DRIVER(*count = gpus.size()); }
int cuDeviceGet(int* device, int index) { DRIVER(gpu_at(index), *device = index); }
int cuDeviceGetName(char* name, int size, int device) { DRIVER(snprintf(name, size, "Emulated sm_%d", gpu_at(device).architecture)); }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { DRIVER(gpu_at(device), *bytes = total_bytes()); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    DRIVER({
        const Gpu& gpu = gpu_at(device);
        // Few multiprocessors, so that blocks loop even over small inputs.
        const std::map<int, int> known = {{16, 5}, {75, gpu.architecture / 10}, {76, gpu.architecture % 10}};
        require(known.contains(attribute), "the attribute is not emulated");
        *value = known.at(attribute);
    });
}

int cuDevicePrimaryCtxRetain(Gpu** context, int device) { DRIVER(*context = &gpu_at(device)); }
int cuCtxSetCurrent(Gpu* context) { return current = context, 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { DRIVER(*total = total_bytes(), *free = *total - current_gpu().used_bytes); }

int cuMemAlloc_v2(uintptr_t* address, size_t size) {
    bool fits = true;
    const int status = guarded(__func__, UNKNOWN, [&] {
        require(size > 0, "an allocation of no bytes");
        if (!(fits = current_gpu().used_bytes + size <= total_bytes())) return;
        const size_t aligned = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, open = (aligned + ALIGNMENT + PAGE - 1) / PAGE * PAGE;
        char* mapping = (char*)mmap(nullptr, open + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(mapping != MAP_FAILED && mprotect(mapping + open, PAGE, PROT_NONE) == 0, "the host is out of memory");
        memset(mapping, 0xff, open);
        *address = (uintptr_t)(mapping + open - aligned);
        allocations[*address] = {current, size, mapping, mapping + open};
        current->used_bytes += size;
    });
    return fits ? status : OUT_OF_MEMORY;
}

int cuMemFree_v2(uintptr_t address) {
    DRIVER({
        require(allocations.contains(address) && allocations[address].gpu == &current_gpu(), "not an allocation of this GPU");
        const Allocation allocation = allocations.extract(address).mapped();
        current->used_bytes -= allocation.size;
        munmap(allocation.mapping, allocation.end + PAGE - allocation.mapping);
    });
}

int cuMemHostAlloc(void** address, size_t size, unsigned) {
    DRIVER(current_gpu(), require(size > 0, "an allocation of no bytes"), pinned[(uintptr_t)(*address = malloc(size))] = size);
}
int cuMemFreeHost(void* address) { DRIVER(current_gpu(), require(pinned.erase((uintptr_t)address), "not pinned memory"), free(address)); }

int cuStreamCreate(void** handle, unsigned) {
    DRIVER(const auto stream = std::make_shared<Stream>(&current_gpu()); streams[*handle = stream.get()] = stream);
}
int cuStreamSynchronize(void* handle) {
    DRIVER({
        Stream& stream = stream_of(handle);
        if (std::exchange(stream.has_kernels, false)) note("wait for kernels");
        stream.run_until(stream.submitted());
    });
}
int cuStreamDestroy_v2(void* handle) { DRIVER(Stream& stream = stream_of(handle); stream.run_until(stream.submitted()); streams.erase(handle)); }

int cuEventCreate(Event** event, unsigned) { DRIVER(*event = new Event{&current_gpu(), nullptr}); }
int cuEventDestroy_v2(Event* event) { DRIVER(delete event); }
int cuEventSynchronize(Event* event) { DRIVER(if (event->stream) event->stream->run_until(event->count)); }
int cuEventRecord(Event* event, void* handle) {
    DRIVER({
        require(event->gpu == stream_of(handle).gpu, "the event belongs to another context");
        *event = {event->gpu, streams[handle], streams[handle]->submitted()};
    });
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const char* from, size_t bytes, void* stream) {
    DRIVER({
        if (is_pinned(from)) return queue_copy(stream, to, &current_gpu(), (uintptr_t)from, nullptr, bytes);
        stream_of(stream).pending.push_back([to, gpu = current, staged = std::vector(from, from + bytes)] {
            require_device_memory(*gpu, to, staged.size());
            memcpy((void*)to, staged.data(), staged.size());
        });
    });
}
int cuMemcpyDtoHAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, void* stream) {
    DRIVER(queue_copy(stream, to, nullptr, from, &current_gpu(), bytes));
}
int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, void* stream) {
    DRIVER(queue_copy(stream, to, &current_gpu(), from, current, bytes));
}
int cuMemcpyPeerAsync(uintptr_t to, Gpu* target, uintptr_t from, Gpu* source, size_t bytes, void* stream) {
    DRIVER(queue_copy(stream, to, target, from, source, bytes));
}
int cuMemsetD8Async(uintptr_t to, unsigned char byte, size_t bytes, void* stream) {
    DRIVER(stream_of(stream).pending.push_back([=, gpu = current] {
        require_device_memory(*gpu, to, bytes);
        memset((void*)to, byte, bytes);
    }));
}

// Only what kernels use: a matrix of BF16 (9), not interleaved, with the 128-byte swizzle (3) and zeros outside.
int cuTensorMapEncodeTiled(TensorMap* map, int type, unsigned rank, uintptr_t address, const uint64_t* sizes, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int, int fill) {
    DRIVER({
        require(current_gpu().architecture == 90, "the GPU has no tensor maps");
        require(type == 9 && rank == 2 && !interleave && swizzle == 3 && !fill && steps[0] == 1 && steps[1] == 1, "the map is not emulated");
        require((uintptr_t)map % 64 == 0 && address % 16 == 0 && strides[0] % 16 == 0, "a map or its matrix is misaligned");
        require(box[0] == 64 && box[1] <= 256 && strides[0] >= 2 * sizes[0], "the box or the stride is wrong");
        require_device_memory(*current, address, sizes[1] * strides[0]);
        *map = {(const unsigned short*)address, sizes[0], sizes[1], strides[0] / 2, box[1], {}};
    });
}

// An image is the architecture, a space, and the path of a shared object.
int cuModuleLoadData(Function** module, char* image) {
    DRIVER({
        require(strtol(image, &image, 10) == current_gpu().architecture, "the image is for another architecture");
        void* library = dlopen(image + 1, RTLD_NOW);
        if (!library) throw std::runtime_error(dlerror());
        *module = new Function{current, library, ""};
    });
}
int cuModuleUnload(Function* module) { DRIVER(require(module->gpu == &current_gpu(), "another context's module"), module->loaded = false); }
int cuModuleGetFunction(Function** function, Function* module, const char* name) {
    DRIVER({
        module->name = name;
        module->entry = (const Entry*)dlsym(module->library, ("entry_" + module->name).c_str());
        require(module->entry, "no such kernel");
        *function = module;
    });
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
    DRIVER({
        require(attribute == 8, "the attribute is not emulated");
        require(value <= shared_limit(*function->gpu), "more shared memory than the GPU has");
        function->shared_limit = value;
    });
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* function, int, size_t shared_bytes) {
    DRIVER(current_gpu(), *blocks = shared_bytes <= function->shared_limit);
}

int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments, void** extra) {
    return guarded(function->name.c_str(), UNKNOWN, [&] {
        const Entry& entry = *function->entry;
        require(function->gpu == &current_gpu(), "the kernel belongs to another context");
        require(x >= 1 && x < 1u << 31 && y >= 1 && y < 1 << 16 && z == 1, "the grid is out of range");
        require(x % entry.cluster == 0, "the grid cuts a cluster");
        require(threads == entry.threads && threads_y == 1 && threads_z == 1 && !extra, "the block is not the kernel's");
        require(shared_bytes <= function->shared_limit, "more shared memory than the kernel may have");
        std::vector<std::vector<uint64_t>> values;
        for (unsigned i = 0; i < entry.parameter_count; i++) {
            require(arguments[i], "too few arguments");
            const uint64_t* words = (uint64_t*)arguments[i];
            require(entry.parameters[i].size >= 8 || *words >> 32 == 0, "an argument is too large for its parameter");
            values.emplace_back(words, words + (entry.parameters[i].size + 7) / 8);
        }
        require(!arguments[entry.parameter_count], "too many arguments");
        stream_of(stream).has_kernels = true;
        stream_of(stream).pending.push_back([=]() mutable { run_kernel(*function, {{x, y, z}, threads, shared_bytes, entry.cluster}, values); });
    });
}

}  // extern "C"
}  // namespace emulator
