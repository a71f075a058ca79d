// The emulated machine: the threads of one cluster, and their shared memory.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

#define LW_RUNTIME
#include "cuda.h"

extern "C" {
lw_position threadIdx, blockIdx;
unsigned char (*lw_own_shared)[];
}

namespace {

constexpr int WARP = 32, MAX_CLUSTER = 8, MAX_THREADS = 1024 * MAX_CLUSTER, MAX_SHARED = 256 << 10;
constexpr size_t STACK_BYTES = 128 << 10, POISONED_STACK_BYTES = 12 << 10;
constexpr unsigned char POISON = 0xff;  // a NaN in every float type

enum class State { running, yielded, at_barrier, at_cluster_barrier, at_warp_barrier, at_mbarrier, ended };
struct Offer { unsigned long long bits; const void* at[2]; };
struct Thread {
  ucontext_t context;  // only used to start the thread: switching by `swapcontext` would cost a system call
  jmp_buf paused;
  State state;
  Offer offers[2];  // double-buffered, so that a lane that is ahead overwrites nothing that others still read
  int exchanges, barrier_threads, arrivals, waits, fences, awaited_phase;
  const void* awaited;
  bool has_started, releases, has_awaited_launch, may_multiply;
};

Thread threads[MAX_THREADS];  // those of the whole cluster, block by block
// Each block's shared array is the middle third of its row, so that accesses on either side are recognised.
alignas(1024) unsigned char shared[MAX_CLUSTER][3 * MAX_SHARED];
jmp_buf scheduler;
char* stacks;
char** addresses;
const lw_call* call;
bool reverse, in_kernel;
int self;

[[noreturn]] void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  if (call) fprintf(stderr, " (in %s, block %u, thread %u)", call->name, blockIdx.x, threadIdx.x);
  _exit(1);
}

int rank_of(int thread) { return thread / call->threads; }
unsigned char* shared_of(int rank) { return shared[rank] + MAX_SHARED; }

bool has_ended(int rank) {
  for (int t = 0; t < call->threads; ++t)
    if (threads[rank * call->threads + t].state != State::ended) return false;
  return true;
}

void pause_as(State state) {
  threads[self].state = state;
  if (!_setjmp(threads[self].paused)) _longjmp(scheduler, 1);
}

// Waits for the whole warp. The values that the lanes offer stay readable until the warp barrier after the next.
struct WarpExchange {
  const int turn = threads[self].exchanges++ % 2, lane = self % WARP;
  explicit WarpExchange(Offer offer) { threads[self].offers[turn] = offer, pause_as(State::at_warp_barrier); }
  const Offer& operator[](int other) const { return threads[self - lane + other].offers[turn]; }
};

}  // namespace
