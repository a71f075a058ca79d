// Work that goes on while a thread does: cp.async, the TMA, and the mbarriers that say when it has ended.
//
// Memory that such work will write is poisoned until it does, so reading it too soon, or reusing it, spoils the result.
#pragma once

#include "memory_checks.h"

namespace {

struct Work {
  void (*run)(const Work&);
  unsigned char* at;
  const void* from;
  unsigned long long numbers[2];
  lw_product product;
  lw_tensor tensor;
  int corner[8], thread, group;
  Work* next;
  int quad[4][4];  // the left fragments of the four lanes that share this thread's rows, if `from` is its own
};

struct Queue {
  Work *first, *last;
  int groups;

  void add(Work work) {
    work.thread = self, work.group = groups;
    if (!reverse) work.run(work), work.run = nullptr;
    Work* kept = (Work*)memcpy(malloc(sizeof work), &work, sizeof work);
    (first ? last->next : first) = kept, last = kept;
  }
  void end_one() {
    Work* work = first;
    first = work->next;
    if (work->run) work->run(*work);
    free(work);
  }
};
Queue queues[MAX_THREADS][3], tiles_in_flight;

void require_nothing_pending() {
  const char* const names[] = {"copy", "store", "wgmma"};
  for (int kind = 0; kind < 3; ++kind)
    if (queues[self][kind].first) fail("race: a thread ends with no wait for its last %s", names[kind]);
}

bool land_a_tile() {
  if (!tiles_in_flight.first) return false;
  const bool was_due = tiles_in_flight.first->run;
  tiles_in_flight.end_one();
  return was_due || land_a_tile();
}

struct Mbarrier { int bytes; short pending; unsigned short count : 15, phase : 1; };

Mbarrier& mbarrier_at(const void* at) {
  Mbarrier& mbarrier = *(Mbarrier*)at;
  const int rank = ((unsigned char*)at - shared[0]) / sizeof shared[0];
  if (mbarrier.count == 0x7fff) fail("race: an mbarrier is used before it is initialised");
  if (has_ended(rank)) fail("race: an mbarrier of block %d is used after the block has ended", rank);
  return mbarrier;
}

bool has_completed(const void* at, int phase) { return ((const Mbarrier*)at)->phase != phase; }

void settle(Mbarrier& mbarrier) {
  if (mbarrier.pending < 0) fail("race: an mbarrier gets more arrivals than its phase counts on");
  if (!mbarrier.pending && !mbarrier.bytes) mbarrier.phase ^= 1, mbarrier.pending = mbarrier.count;
}

unsigned swizzled(unsigned address, int row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }

// The coordinates of a box's nth element. In im2col mode, its pixel walks each image's window and is then shifted.
void locate(const Work& work, int n, long long (&x)[5]) {
  const lw_tensor& tensor = work.tensor;
  for (int d = 0; d < tensor.rank; n /= tensor.box[d++]) {
    if (d && tensor.steps[0]) break;
    x[d] = (long long)work.corner[d] + n % tensor.box[d];
  }
  if (!tensor.steps[0]) return;
  for (int d = 1; d < tensor.rank - 1; ++d) {
    const int first = tensor.lower[d - 1], step = tensor.steps[d - 1], shift = work.corner[tensor.rank + d - 1];
    const int places = (tensor.extents[d] + tensor.upper[d - 1] - first - 1) / step + 1, place = (work.corner[d] - first) / step;
    if (work.corner[d] != first + place * step || place < 0 || place >= places) fail("a first pixel lies off its walk");
    if (shift < 0 || shift >> 16 / (tensor.rank - 2)) fail("a shift of %d pixels is out of range", shift);
    n += place, x[d] = first + n % places * step + shift, n /= places;
  }
  x[tensor.rank - 1] = (long long)work.corner[tensor.rank - 1] + n;
}

// Calls `move` with each element's place in shared memory and, if it is within the array, in global memory.
template <class Move> int each_element(const Work& work, Move move) {
  const lw_tensor& tensor = work.tensor;
  const int offset = (work.at - shared[0]) % sizeof shared[0] - MAX_SHARED, size = tensor.element_bytes;
  int count = 1;
  for (int d = 0; d < tensor.rank; ++d) count *= tensor.box[d];
  if (offset % (8 * tensor.box[0] * size)) fail("a tile at byte %d is not aligned to its swizzle", offset);
  if (offset < 0 || offset + count * size > call->shared_bytes) fail("stray tile at byte %d of shared memory", offset);
  for (int n = 0; n < count; ++n) {
    char* far = tensor.start;
    long long x[5];
    locate(work, n, x);
    for (int d = 0; d < tensor.rank && far; ++d)
      far = 0 <= x[d] && x[d] < tensor.extents[d] ? far + x[d] * tensor.strides[d] * size : nullptr;
    move(work.at - offset + swizzled(offset + n * size, tensor.box[0] * size), far, size);
  }
  return count * size;
}

void load_tile(const Work& work) {
  Mbarrier& mbarrier = mbarrier_at(work.from);
  mbarrier.bytes -= each_element(work, [&](unsigned char* near, char* far, int size) {
    unsigned bits = 0;
    if (far) memcpy(&bits, far, size);
    if (work.tensor.rounds && ~bits & 0x7f800000) bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
    memcpy(near, &bits, size);
  });
  settle(mbarrier);
}

void store_tile(const Work& work) {
  each_element(work, [](unsigned char* near, char* far, int size) { far && memcpy(far, near, size); });
}

void require_fenced(unsigned char* near) {
  const Touch& write = shadows[rank_of(self)][near - shared_of(rank_of(self))].write;
  if (write.fences == threads[write.thread].fences) fail("race: the TMA reads what was written with no proxy fence since");
}

}  // namespace

extern "C" {
void lw_commit(lw_queue kind) { ++queues[self][kind].groups, threads[self].may_multiply &= kind != lw_products; }

void lw_drain(lw_queue kind, int left) {
  Queue& queue = queues[self][kind];
  if (kind == lw_products) pause_as(State::yielded);  // a slot that was freed too soon is now filled again
  while (queue.first && queue.first->group < queue.groups - left) queue.end_one();
}

void lw_copy(void* at, const void* from, int bytes, bool exists) {
  if (size_t(at) % bytes || (exists && size_t(from) % bytes)) fail("an asynchronous copy is misaligned");
  if (exists) check(from, bytes, false);
  check(at, bytes, true), memset(at, POISON, bytes);
  const auto run = [](const Work& work) {
    check(work.at, work.numbers[0], true);
    work.from ? memcpy(work.at, work.from, work.numbers[0]) : memset(work.at, 0, work.numbers[0]);
  };
  queues[self][lw_copies].add({run, (unsigned char*)at, exists ? from : nullptr, {unsigned(bytes)}});
}

void lw_init(long long* at, int count) { check(at, sizeof *at, true), *(Mbarrier*)at = {0, short(count), (unsigned short)count, 0}; }
void lw_publish_signals() {}
void lw_fence_proxy() { ++threads[self].fences; }

void lw_arrive(long long* at, int rank, int bytes) {
  check(at, sizeof *at, false);
  Mbarrier& mbarrier = mbarrier_at(rank < 0 ? at : lw_mapa(at, rank));
  mbarrier.bytes += bytes, --mbarrier.pending;
  settle(mbarrier);
}

void lw_await_signal(long long* at, int phase) {
  check(at, sizeof *at, false), mbarrier_at(at);
  threads[self].awaited = at, threads[self].awaited_phase = phase;
  if (!has_completed(at, phase)) pause_as(State::at_mbarrier);
}

void lw_move_tile(const void* at, const void* map, long long* mbarrier, int blocks, const int* corner, bool walks) {
  Work work = {mbarrier ? load_tile : store_tile, (unsigned char*)at, mbarrier};
  memcpy(&work.tensor, map, sizeof work.tensor);
  if (walks != bool(work.tensor.steps[0])) fail("a tensor map is used in another mode than its own");
  memcpy(work.corner, corner, (walks ? 2 * work.tensor.rank - 2 : work.tensor.rank) * sizeof *corner);
  if (size_t(work.tensor.start) % 16) fail("a tensor map is misaligned");
  if (corner[0] * (long long)work.tensor.element_bytes % 16) fail("a box starts at column %d, off 16 bytes", corner[0]);
  each_element(work, [&](unsigned char* near, char* far, int size) {
    if (far) check(far, size, !mbarrier);
    if (far && !mbarrier) require_fenced(near);
  });
  if (!mbarrier) return queues[self][lw_stores].add(work);
  for (int rank = 0; rank < blocks; ++rank) {
    if (blocks > 1) work.at = (unsigned char*)lw_mapa((void*)at, rank), work.from = lw_mapa(mbarrier, rank);
    each_element(work, [](unsigned char* near, char*, int size) { memset(near, POISON, size); });
    tiles_in_flight.add(work);
  }
}
}
