// libnvrtc: compiles a kernel with g++, against the twins of hw.cuh and hopper.cuh, into a shared object beside this library.
// SOURCES and BUILD, the folders of the emulator's sources and of its library, come from the command line.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace emulator {
namespace {

struct Program {
    std::string name;
    std::map<std::string, std::string> files;
    std::string log, image;
};

constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90, 120};

// Products merge with sums, as NVRTC lets them, unless the kernel forbids it. Kernels pun types.
const std::string COMPILER =
    "g++ -std=c++17 -O1 -fexpensive-optimizations -march=native -pipe -fPIC -shared -nostdlib -fno-exceptions -w "
    "-fno-gnu-unique "
    "-fno-strict-aliasing -fno-math-errno -fsanitize=alignment -fsanitize-undefined-trap-on-error -I'" SOURCES "' ";

bool compile(Program& program, const std::string& flags, const std::string& library) {
    namespace fs = std::filesystem;
    const fs::path folder = library + "." + std::to_string(gettid());
    fs::create_directories(folder);
    for (const auto& [name, text] : program.files) std::ofstream(folder / name) << text;
    const std::string command = "cd '" + folder.string() + "' && " + COMPILER + flags +
                                " kernel.cpp '" BUILD "/libemulator.so' -lm -lc -o kernel.so 2>log";
    const bool compiled = system(command.c_str()) == 0;
    program.log = (std::ostringstream() << std::ifstream(folder / "log").rdbuf()).str();
    if (compiled) fs::rename(folder / "kernel.so", library);
    fs::remove_all(folder);
    return compiled;
}

}  // namespace

extern "C" {

// No real release has this number, so the two never share an entry of the kernel cache. With EMULATED_OLD_NVRTC it is 12.4,
// which needs a cache of its own.
int nvrtcVersion(int* major, int* minor) {
    const bool old = getenv("EMULATED_OLD_NVRTC");
    return *major = old ? 12 : 13, *minor = old ? 4 : 999, 0;
}
int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), 0; }
int nvrtcGetSupportedArchs(int* list) { return memcpy(list, ARCHITECTURES, sizeof ARCHITECTURES), 0; }

int nvrtcCreateProgram(Program** created, const char* source, const char* name, int count, const char** texts, const char** names) {
    Program& program = *(*created = new Program{name, {}, "", ""});
    for (int i = 0; i < count; i++) program.files[names[i]] = texts[i];
    for (const char* twin : {"hw.cuh", "hopper.cuh"}) program.files.erase(twin);
    const std::string kernel = "run_" + program.name;
    program.files["kernel.cpp"] = source + ("\nextern \"C\" const emulator::Entry entry_" + kernel) +
                                  " = emulator::entry_of<" + kernel + ">(" + kernel + ", THREADS, CLUSTER);\n";
    return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    int architecture = 0;
    std::string flags;
    for (int i = 0; i < count; i++) {
        sscanf(options[i], "--gpu-architecture=sm_%d", &architecture);
        if (!strcmp(options[i], "--fmad=false")) flags = "-ffp-contract=off";
    }
    std::string all = flags;
    for (const auto& file : program->files) all += file.second;
    const std::string library = BUILD "/kernels/" + program->name + "-" + std::to_string(std::hash<std::string>()(all)) + ".so";
    program->image = std::to_string(architecture) + " " + library;
    return std::filesystem::exists(library) || compile(*program, flags, library) ? 0 : 6;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, 0; }
int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->image.size() + 1, 0; }
int nvrtcGetCUBIN(Program* program, char* image) { return strcpy(image, program->image.c_str()), 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

}  // extern "C"
}  // namespace emulator
