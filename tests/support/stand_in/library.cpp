// CUDA's runtime and driver, as far as exports use them, over the emulator. Device memory is the host's.
// The driver's half is compiled against the real cuda.h, so that its layouts and numbers are held to it.
#include <cuda.h>
#include <setjmp.h>
#include <unistd.h>

#include "cuda_runtime.h"

static jmp_buf fault;
#define _exit(status) _longjmp(fault, 1)
#define main emulator_main
#include "emulator/runtime.cpp"

const lw_buffer lw_buffers[] = {{}};
const lw_call lw_calls[] = {{}};

extern "C" {
// Tests set the first two, and read the others.
int stand_in_capability = 90, stand_in_driver = 13000, stand_in_launches, stand_in_overlaps, stand_in_contexts;
void* stand_in_stream;
}

namespace {

StandInKernel kernels[1 << 14];
int kernel_count;
bool runtime_has_context;

// The latest of those that match, since exports share their kernels' names.
template <class Matches> StandInKernel* find(Matches matches) {
  for (int n = kernel_count; n--;)
    if (matches(kernels[n])) return &kernels[n];
  return nullptr;
}

CUresult launch(const StandInKernel& kernel, unsigned blocks, int threads, int shared_bytes, void* stream, bool overlaps,
                void** arguments) {
  if (shared_bytes > kernel.allowed_shared_bytes || !blocks || blocks % kernel.cluster_blocks) return CUDA_ERROR_INVALID_VALUE;
  ++stand_in_launches, stand_in_overlaps += overlaps, stand_in_stream = stream;
  const lw_call one = {kernel.run, kernel.name, blocks, threads, shared_bytes, kernel.cluster_blocks, overlaps};
  if (!stacks) stacks = reserve(STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE);
  call = &one, addresses = (char**)arguments, in_kernel = true;
  if (_setjmp(fault)) return in_kernel = false, CUDA_ERROR_LAUNCH_FAILED;
  for (unsigned first = 0; first < blocks; first += kernel.cluster_blocks) run_cluster(first);
  return in_kernel = false, CUDA_SUCCESS;
}

}  // namespace

int stand_in_register(StandInKernel kernel) { return kernels[kernel_count++] = kernel, 0; }

cudaError_t cudaMalloc(void** at, size_t bytes) { return posix_memalign(at, 256, bytes) ? cudaErrorInvalidValue : cudaSuccess; }
cudaError_t cudaFree(void* at) { return free(at), cudaSuccess; }
cudaError_t cudaMemset(void* at, int byte, size_t bytes) { return memset(at, byte, bytes), cudaSuccess; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { return memcpy(to, from, bytes), cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = stand_in_driver, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return runtime_has_context = false, *device = 0, cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "an error"; }
const char* cudaGetErrorString(cudaError_t) { return "of the stand-in"; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? stand_in_capability / 10 : stand_in_capability % 10;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, int, void*) {
  *found = !strcmp(name, "cuTensorMapEncodeTiled")    ? (void*)cuTensorMapEncodeTiled
           : !strcmp(name, "cuTensorMapEncodeIm2col") ? (void*)cuTensorMapEncodeIm2col
                                                      : nullptr;
  return cudaSuccess;
}

cudaError_t stand_in_set_attribute(const void* function, int attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  find([&](auto& kernel) { return kernel.function == function; })->allowed_shared_bytes = value;
  return runtime_has_context = true, cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  const bool overlaps = config->numAttrs && config->attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                        config->attrs->val.programmaticStreamSerializationAllowed;
  return (cudaError_t)launch(*find([&](auto& kernel) { return kernel.function == function; }), config->gridDim,
                             config->blockDim, config->dynamicSmemBytes, config->stream, overlaps, arguments);
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = stand_in_driver, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "AN_ERROR_OF_THE_STAND_IN", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = (CUcontext)kernels, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return --stand_in_contexts, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) {
  return context == (CUcontext)kernels ? ++stand_in_contexts, CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  return !stand_in_contexts ? CUDA_ERROR_INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = (CUfunction)find([&](auto& kernel) { return !strcmp(kernel.name, name); });
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule, const char* name) {
  const StandInKernel* found = find([&](auto& kernel) { return !strcmp(kernel.name, name); });
  return found ? *address = (CUdeviceptr)found->function, *bytes = 16, CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemHostAlloc(void** at, size_t bytes, unsigned flags) {
  const bool is_reachable = flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  return is_reachable ? *at = memset(malloc(bytes), POISON, bytes), CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const CUstreamCaptureMode before = current;
  const bool is_known = *mode == CU_STREAM_CAPTURE_MODE_GLOBAL || *mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  return current = *mode, *mode = before, is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamCreate(CUstream*, unsigned flags) { return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return stand_in_contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return ((StandInKernel*)function)->allowed_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (!stand_in_contexts) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  const bool overlaps = config->numAttrs && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                        config->attrs->value.programmaticStreamSerializationAllowed;
  return launch(*(StandInKernel*)function, config->gridDimX, config->blockDimX, config->sharedMemBytes, config->hStream,
                overlaps, arguments);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                const cuuint64_t* extents, const cuuint64_t* stride_bytes, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!stand_in_contexts && !runtime_has_context) return CUDA_ERROR_INVALID_CONTEXT;
  const bool rounds = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const int size = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  const int row_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32 : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64 :
                        swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : 0;
  bool is_valid = (size < 4 || rounds || type == CU_TENSOR_MAP_DATA_TYPE_UINT32) && size_t(map) % 64 == 0 &&
                  size_t(start) % 16 == 0 && row_bytes == box[0] * size && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                  promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_256B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  lw_tensor tensor = {(char*)start, int(rank), size, rounds};
  for (unsigned d = 0; d < rank; ++d) {
    tensor.extents[d] = extents[d], tensor.box[d] = box[d], tensor.strides[d] = d ? stride_bytes[d - 1] / size : 1;
    is_valid &= steps[d] == 1 && (!d || stride_bytes[d - 1] % 16 == 0);
  }
  memcpy(map, &tensor, sizeof tensor);
  // The fault of older drivers on Blackwell. The bit is part of `rank`, so the emulator cannot use a map that keeps it.
  if (stand_in_capability >= 100 && stand_in_driver <= 13010) ((unsigned char*)map)[85 / 8] |= 1 << 85 % 8;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                 const cuuint64_t* extents, const cuuint64_t* stride_bytes, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const cuuint32_t box[5] = {channels, pixels, 1, 1, 1}, ones[5] = {1, 1, 1, 1, 1};
  const CUresult status =
      cuTensorMapEncodeTiled(map, type, rank, start, extents, stride_bytes, box, ones, interleave, swizzle, promotion, fill);
  lw_tensor& tensor = *(lw_tensor*)map;
  for (unsigned d = 0; d + 2 < rank; ++d) tensor.lower[d] = lower[d], tensor.upper[d] = upper[d], tensor.steps[d] = steps[d + 1];
  return rank >= 3 && steps[0] == 1 && steps[rank - 1] == 1 ? status : CUDA_ERROR_INVALID_VALUE;
}
