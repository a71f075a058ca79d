// Comes before a text of kernels, and lets the host's compiler build it.
#include <stdint.h>
#include <string.h>

#include "cuda_runtime.h"
#include "emulator/cuda.h"

// CUDA's header brings <math.h>, which the emulator's own functions would clash with.
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")
#define frexp __builtin_frexp
#define ldexp __builtin_ldexp

namespace lw {
extern "C" unsigned char (*lw_own_shared)[];
}

template <auto KERNEL, size_t... N, class... Parameters> void lw_call_with(void** at, void (*)(Parameters...)) {
  if constexpr (sizeof...(N) == sizeof...(Parameters)) KERNEL(*(Parameters*)at[N]...);
  else lw_call_with<KERNEL, N..., sizeof...(N)>(at, KERNEL);
}

template <auto KERNEL> int lw_register(const char* name, int cluster_blocks) {
  return stand_in_register({(const void*)KERNEL, name, [](void** at) { lw_call_with<KERNEL>(at, KERNEL); }, cluster_blocks});
}
