// Matmuls. Tensor cores reach their rate only where each row of each operand starts on a multiple of 16 bytes.
#include <cublasLt.h>

#include <initializer_list>

#include "stand_in.h"

// Also serves as cuBLASLt's layout.
struct Matrix {
  cudaDataType type;
  int64_t stride, num_rows = 0, num_columns = 0;
};

static bool is_aligned(const void* start, const Matrix& matrix) {
  int element_size = matrix.type == CUDA_R_16BF || matrix.type == CUDA_R_16F ? 2 : 4;
  return (reinterpret_cast<uintptr_t>(start) | matrix.stride * element_size) % 16 == 0;
}

static cublasStatus_t multiply(int64_t m, int64_t n, int64_t k, const void* a, Matrix of_a, const void* b, Matrix of_b,
                               const void* c, Matrix of_c) {
  bool aligned = is_aligned(a, of_a) && is_aligned(b, of_b) && is_aligned(c, of_c);
  trace("matmul\t%ld\t%ld\t%ld\t%s", m, n, k, aligned ? "aligned" : "unaligned");
  check_is_computed("cuBLAS");
  return CUBLAS_STATUS_SUCCESS;
}

static Matrix& matrix_of(cublasLtMatrixLayout_t layout) { return *reinterpret_cast<Matrix*>(layout); }

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new_handle<cublasHandle_t>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void*,
                            const void* a, cudaDataType type_a, int lda, const void* b, cudaDataType type_b, int ldb,
                            const void*, void* c, cudaDataType type_c, int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(m, n, k, a, {type_a, lda}, b, {type_b, ldb}, c, {type_c, ldc});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                          const void*, const void* a, cudaDataType type_a, int lda, long long,
                                          const void* b, cudaDataType type_b, int ldb, long long, const void*, void* c,
                                          cudaDataType type_c, int ldc, long long, int, cublasComputeType_t,
                                          cublasGemmAlgo_t) {
  return multiply(m, n, k, a, {type_a, lda}, b, {type_b, ldb}, c, {type_c, ldc});
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float*,
                              const float* a, int lda, const float* b, int ldb, const float*, float* c, int ldc) {
  return multiply(m, n, k, a, {CUDA_R_32F, lda}, b, {CUDA_R_32F, ldb}, c, {CUDA_R_32F, ldc});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t num_rows,
                                          uint64_t num_columns, int64_t stride) {
  *layout = reinterpret_cast<cublasLtMatrixLayout_t>(new Matrix{type, stride, int64_t(num_rows), int64_t(num_columns)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete &matrix_of(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t* found,
                                              int* count) {
  *found = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t of_a, const void* b, cublasLtMatrixLayout_t of_b, const void*,
                              const void*, cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  Matrix left = matrix_of(of_a), result = matrix_of(of_d);
  int64_t k = left.num_rows * left.num_columns / result.num_rows;
  return multiply(result.num_rows, result.num_columns, k, a, left, b, matrix_of(of_b), d, result);
}
}
