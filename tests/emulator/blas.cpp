// libcublasLt: D = Aᵀ B on column-major matrices, and the choice of an algorithm for it.
//
// The heuristic first offers what a caller must turn down: an algorithm that splits the sum, and one that cannot take few
// rows. An algorithm may only be used at the alignment that it was chosen for. TF32 truncates, which is the worst case.
#include <bit>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "block.h"
#include "gpu.h"

namespace emulator {
namespace {

enum Type { F32 = 0, F16 = 2, BF16 = 14 };
enum Compute { COMPUTE_32F = 68, COMPUTE_TF32 = 77 };
constexpr int NOT_SUPPORTED = 15, INVALID_VALUE = 7;

struct Matrix {
    Type type;
    size_t rows, columns, pitch;

    size_t element_bytes() const { return type == F32 ? 4 : 2; }
    size_t bytes() const { return ((columns - 1) * pitch + rows) * element_bytes(); }

    float get(uintptr_t data, size_t row, size_t column, bool tf32) const {
        const size_t index = column * pitch + row;
        if (type == F32) return std::bit_cast<float>(((uint32_t*)data)[index] & (tf32 ? 0xffffe000 : ~0u));
        const uint16_t bits = ((uint16_t*)data)[index];
        return type == F16 ? widen_f16(bits) : std::bit_cast<float>((uint32_t)bits << 16);
    }
    void set(uintptr_t data, size_t row, size_t column, float value) const {
        if (type == F32) ((float*)data)[column * pitch + row] = value;
        else ((uint16_t*)data)[column * pitch + row] = type == F16 ? round_to_f16(value) : round_to_bf16(value);
    }
};

struct Product {
    Compute compute;
    int transpose_a = 0;
};

using Preference = std::map<int, uint64_t>;

struct Algorithm {
    uint64_t splits, least_columns, alignments[4], unused[2];
};

struct Offer {
    Algorithm algorithm;
    size_t workspace_bytes;
    int state, unused[5];
};
static_assert(sizeof(Offer) == 96);

void require_valid(const Gpu* handle, const Product& product, const Matrix& a, const Matrix& b, const Matrix& d) {
    require(handle == &current_gpu(), "the handle belongs to another context");
    require(product.transpose_a == 1, "only a transposed A is emulated");
    require(a.rows == b.rows && d.rows == a.columns && d.columns == b.columns, "the shapes do not agree");
    require(a.type == b.type && (d.type == a.type || d.type == F32), "cuBLASLt has no such combination of types");
    require(product.compute == COMPUTE_32F || (product.compute == COMPUTE_TF32 && a.type == F32), "a wrong compute type");
}

void multiply(bool tf32, uintptr_t a, const Matrix& left, uintptr_t b, const Matrix& right, uintptr_t d, const Matrix& result) {
    const size_t depth = left.rows, width = result.rows;
    std::vector<float> weights(depth * width), sums;
    for (size_t i = 0; i < width; i++)
        for (size_t k = 0; k < depth; k++) weights[k * width + i] = left.get(a, k, i, tf32);
    for (size_t column = 0; column < result.columns; column++) {
        sums.assign(width, 0);
        for (size_t k = 0; k < depth; k++) {
            const float factor = right.get(b, k, column, tf32);
            for (size_t i = 0; i < width; i++) sums[i] += factor * weights[k * width + i];
        }
        for (size_t i = 0; i < width; i++) result.set(d, i, column, sums[i]);
    }
}

}  // namespace

#define BLAS(...) return guarded(__func__, INVALID_VALUE, [&] { __VA_ARGS__; })

extern "C" {

size_t cublasLtGetVersion() { return 139900; }
int cublasLtCreate(Gpu** handle) { BLAS(*handle = &current_gpu()); }
int cublasLtDestroy(Gpu* handle) { BLAS(require(handle == &current_gpu(), "the handle belongs to another context")); }

int cublasLtMatrixLayoutCreate(Matrix** matrix, Type type, size_t rows, size_t columns, size_t pitch) {
    if (!rows || !columns || pitch < rows || (type != F32 && type != F16 && type != BF16)) return INVALID_VALUE;
    return *matrix = new Matrix{type, rows, columns, pitch}, 0;
}
int cublasLtMatrixLayoutDestroy(Matrix* matrix) { return delete matrix, 0; }

int cublasLtMatmulDescCreate(Product** product, Compute compute, Type scale) {
    return scale == F32 ? *product = new Product{compute}, 0 : INVALID_VALUE;
}
int cublasLtMatmulDescSetAttribute(Product* product, int attribute, const int* value, size_t size) {
    return attribute == 3 && size == 4 ? product->transpose_a = *value, 0 : INVALID_VALUE;
}
int cublasLtMatmulDescDestroy(Product* product) { return delete product, 0; }

// Attribute 1 is the workspace, 3 the ways to split a sum, and 5 to 8 the alignments of A to D.
int cublasLtMatmulPreferenceCreate(Preference** preference) {
    return *preference = new Preference{{1, 0}, {3, 7}, {5, 256}, {6, 256}, {7, 256}, {8, 256}}, 0;
}
int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t size) {
    if (!preference->contains(attribute) || size != (attribute == 1 ? 8 : 4)) return INVALID_VALUE;
    return memcpy(&(*preference)[attribute], value, size), 0;
}
int cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, 0; }

int cublasLtMatmulAlgoGetHeuristic(Gpu* handle, Product* product, Matrix* a, Matrix* b, Matrix*, Matrix* d,
                                   Preference* preference, int most, Offer* offers, int* count) {
    BLAS({
        require_valid(handle, *product, *a, *b, *d);
        Preference& wishes = *preference;
        for (*count = 0; *count < std::min(most, getenv("EMULATED_UNEVEN") ? 1 : 3); ++*count) {
            const Algorithm algorithm{*count == 0 ? 4u : 1, *count == 1 ? 64u : 1, {wishes[5], wishes[6], wishes[7], wishes[8]}, {}};
            offers[*count] = {algorithm, wishes[1], 0, {}};
        }
    });
}

int cublasLtMatmulAlgoConfigGetAttribute(Algorithm* algorithm, int attribute, int* value, size_t size, size_t* written) {
    return attribute == 2 && size == 4 ? *value = algorithm->splits, *written = 4, 0 : INVALID_VALUE;
}

int cublasLtMatmulAlgoCheck(Gpu*, Product*, Matrix*, Matrix* b, Matrix*, Matrix*, Algorithm* algorithm, Offer*) {
    return b->columns < algorithm->least_columns ? NOT_SUPPORTED : 0;
}

int cublasLtMatmul(Gpu* handle, Product* product, float* alpha, uintptr_t a, Matrix* left, uintptr_t b, Matrix* right, float* beta,
                   uintptr_t c, Matrix*, uintptr_t d, Matrix* result, Algorithm* algorithm, uintptr_t workspace,
                   size_t workspace_bytes, void* stream) {
    BLAS({
        require_valid(handle, *product, *left, *right, *result);
        require(*alpha == 1 && *beta == 0, "only alpha 1 and beta 0 are emulated");
        require(algorithm ? algorithm->splits == 1 && algorithm->least_columns == 1 : !!getenv("EMULATED_UNEVEN"),
                "the algorithm does not serve every batch");
        const uintptr_t addresses[] = {a, b, c, d};
        for (int i = 0; algorithm && i < 4; i++) require(addresses[i] % algorithm->alignments[i] == 0, "less alignment than was promised");
        require(workspace % 256 == 0, "the workspace is misaligned");
        stream_of(stream).pending.push_back([=, tf32 = product->compute == COMPUTE_TF32, left = *left, right = *right, result = *result] {
            require_device_memory(*handle, a, left.bytes());
            require_device_memory(*handle, b, right.bytes());
            require_device_memory(*handle, d, result.bytes());
            require_device_memory(*handle, workspace, workspace_bytes);
            multiply(tf32, a, left, b, right, d, result);
        });
    });
}

}  // extern "C"
}  // namespace emulator
