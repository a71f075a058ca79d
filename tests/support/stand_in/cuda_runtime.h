// As much of the CUDA runtime as an export uses. `library.cpp` implements it over the emulator.
#pragma once

#include <stddef.h>

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorMisalignedAddress = 716,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
enum { cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize, cudaLaunchAttributeProgrammaticStreamSerialization };
typedef struct CUstream_st* cudaStream_t;

struct cudaLaunchAttribute {
  int id;
  struct { int programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  unsigned gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

// What nvcc's registration, or a loaded module, would tell the driver.
struct StandInKernel {
  const void* function;
  const char* name;
  void (*run)(void**);
  int cluster_blocks, allowed_shared_bytes = 48 << 10;
};

extern "C" {
cudaError_t cudaMalloc(void**, size_t), cudaFree(void*), cudaMemset(void*, int, size_t), cudaDeviceSynchronize();
cudaError_t cudaMemcpy(void*, const void*, size_t, cudaMemcpyKind);
cudaError_t cudaDriverGetVersion(int*), cudaGetDevice(int*), cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, int, void*);
cudaError_t stand_in_set_attribute(const void*, int, int), cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**);
const char *cudaGetErrorName(cudaError_t), *cudaGetErrorString(cudaError_t);
int stand_in_register(StandInKernel);
}

template <class T> cudaError_t cudaMemcpyToSymbol(T& symbol, const void* from, size_t bytes) {
  return cudaMemcpy(&symbol, from, bytes, cudaMemcpyHostToDevice);
}

template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  return stand_in_set_attribute((const void*)kernel, attribute, value);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... given) {
  return [&](Parameters... values) {
    void* at[] = {&values..., nullptr};
    return cudaLaunchKernelExC(config, (const void*)kernel, at);
  }(given...);
}
