// The asynchronous and matrix instructions, as emitted CUDA calls them. The runtime does their work.
#pragma once

enum lw_operand { lw_f16, lw_bf16, lw_tf32, lw_e4m3, lw_e5m2, lw_s8, lw_u8 };
enum lw_queue { lw_copies, lw_stores, lw_products };
struct lw_tensor {
  char* start;
  int rank, element_bytes, rounds;
  int extents[5], box[5];
  long long strides[5];
  short lower[3], upper[3];  // in im2col mode, the corners of the walk in each spatial dimension
  char steps[3];             // and its steps, which are 0 in tiled mode
};
struct lw_product { int columns; lw_operand types[2]; int transposed[2]; };

extern "C" {
void lw_sync_warp(), lw_fence_proxy(), lw_publish_signals(), lw_begin_wgmma();
void lw_barrier(int threads), lw_commit(lw_queue), lw_drain(lw_queue, int left), lw_set_registers(int count, bool grows);
void lw_copy(void* at, const void* from, int bytes, bool exists);
void lw_init(long long* at, int count), lw_arrive(long long* at, int rank, int bytes);
void lw_await_signal(long long* at, int phase);
void lw_move_tile(const void* at, const void* map, long long* signal, int blocks, const int* corner, bool walks = false);
void lw_matrices(int* to, const void* at, int count, bool transposed);
void lw_warp_product(lw_product, float* d, const int* a, const int* b);
void lw_warpgroup_product(lw_product, float* d, unsigned long long a, unsigned long long b, bool adds);
void lw_warpgroup_product_of_fragment(lw_product, float* d, const int* a, unsigned long long b, bool adds);
}

#ifndef LW_RUNTIME
template <class Map> Map lw_encode(lw_tensor tensor) {
  Map map;
  static_assert(sizeof tensor <= sizeof map);
  memcpy(&map, &tensor, sizeof tensor);
  return map;
}
inline unsigned lw_shared_address(const void* at) { return (const unsigned char*)at - lw_shared; }
template <int THREADS> void lw_sync_consumers() { lw_barrier(THREADS); }
template <int N> void lw_grow_registers() { lw_set_registers(N, true); }
template <int N> void lw_shrink_registers() { lw_set_registers(N, false); }
inline int lw_same_in_warp(int a) { return a; }
template <int N, int FIRMLY> void lw_pin_registers(float*) {}
template <int N> void lw_pin_words(int*) {}

template <int BYTES> void lw_copy_async(void* at, const void* from, bool exists) { lw_copy(at, from, BYTES, exists); }
inline void lw_commit_copies() { lw_commit(lw_copies); }
inline void lw_commit_stores() { lw_commit(lw_stores); }
inline void lw_commit_wgmma() { lw_commit(lw_products); }
template <int LEFT> void lw_await_copies() { lw_drain(lw_copies, LEFT); }
template <int LEFT> void lw_await_stores() { lw_drain(lw_stores, LEFT); }
template <int LEFT> void lw_await_wgmma() { lw_drain(lw_products, LEFT); }

template <int COUNT> void lw_init_signal(long long* at) { lw_init(at, COUNT); }
template <int BYTES> void lw_expect_bytes(long long* at) { lw_arrive(at, -1, BYTES); }
inline void lw_signal(long long* at) { lw_arrive(at, -1, 0); }
inline void lw_signal_block(long long* at, int rank) { lw_arrive(at, rank, 0); }
template <int BLOCKS, class Map, class... X> void lw_load_tile(void* at, const Map& map, long long* signal, X... x) {
  const int corner[] = {int(x)...};
  lw_move_tile(at, &map, signal, BLOCKS, corner);
}
template <int BLOCKS, class Map, class... X> void lw_load_pixels(void* at, const Map& map, long long* signal, X... x) {
  const int corner[] = {int(x)...};
  lw_move_tile(at, &map, signal, BLOCKS, corner, true);
}
template <class Map, class... X> void lw_store_tile(const Map& map, const void* at, X... x) {
  const int corner[] = {int(x)...};
  lw_move_tile(at, &map, nullptr, 1, corner);
}

template <int COUNT, int TRANSPOSED> void lw_load_matrices(int* to, const void* at) {
  lw_matrices(to, at, COUNT, TRANSPOSED);
}
// Integer sums travel as the bits of floats.
template <int COLUMNS, lw_operand A, lw_operand B, class Sum> void lw_mma(Sum* d, const int* a, const int* b) {
  lw_warp_product({COLUMNS, {A, B}}, (float*)d, a, b);
}
template <int COLUMNS, lw_operand A, lw_operand B, int A_TRANSPOSED, int B_TRANSPOSED, class Sum>
void lw_wgmma(Sum* d, unsigned long long a, unsigned long long b, int adds) {
  lw_warpgroup_product({COLUMNS, {A, B}, {A_TRANSPOSED, B_TRANSPOSED}}, (float*)d, a, b, adds);
}
template <int COLUMNS, lw_operand A, lw_operand B, int B_TRANSPOSED>
void lw_wgmma(float* d, const int* a, unsigned long long b, int adds) {
  lw_warpgroup_product_of_fragment({COLUMNS, {A, B}, {0, B_TRANSPOSED}}, d, a, b, adds);
}
#endif
