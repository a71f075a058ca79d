// The kernels that measuring itself needs.

// Holds the stream, so that the launches behind it are all queued before the first one starts.
extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(200);
}

// Fills `out` with pseudo-random picks from `pool`. The hash is SplitMix64's finaliser.
extern "C" __global__ void fill(unsigned char* out, unsigned long long size, const unsigned char* pool,
                                unsigned long long pool_size, unsigned long long element_bytes, unsigned long long seed) {
  for (unsigned long long n = blockIdx.x * blockDim.x + threadIdx.x; n < size; n += gridDim.x * blockDim.x) {
    unsigned long long hash = (n + (seed << 32)) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
    const unsigned long long pick = (hash >> 32) * pool_size >> 32;
    for (int byte = 0; byte < element_bytes; ++byte) out[n * element_bytes + byte] = pool[pick * element_bytes + byte];
  }
}
