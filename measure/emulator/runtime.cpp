// Runs emitted kernels on the CPU: one cluster at a time (most are one block), its threads as fibers.
//
// The kernels are compiled with -fsanitize=thread but linked with this file, not with the sanitizer. So the compiler
// reports each memory access to the hooks below, which check bounds, alignment and races on shared memory exactly.
//
// Usage: runner forward|reverse. Standard input has the inputs' bytes, and standard output gets the outputs'.
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define LW_RUNTIME
#include "cuda.h"

namespace {

constexpr int WARP = 32, MAX_CLUSTER = 8, MAX_THREADS = 1024 * MAX_CLUSTER, MAX_SHARED = 256 << 10;
constexpr int SEVERAL = -1;
constexpr size_t STACK_BYTES = 128 << 10;
constexpr size_t MOAT_BYTES = size_t(1) << 24;  // unmapped space around each buffer, so a stray access is attributed
constexpr unsigned char POISON = 0xff;          // a NaN in every float type

enum class State { running, at_barrier, at_cluster_barrier, at_shuffle, ended };
struct Thread {
  ucontext_t context;
  State state;
  unsigned long long offered, received;
  int lane_mask, arrivals, waits;
  bool releases, has_awaited_launch;
};
// Who last wrote or read a byte, and when. Epochs count barriers: accesses within one are not ordered.
struct Touch { unsigned long long cluster_epoch, block_epoch; int thread; };
struct Shadow { Touch write, read, remote_read; };

Thread threads[MAX_THREADS];  // those of the whole cluster, block by block
Shadow shadows[MAX_CLUSTER][MAX_SHARED];
// Each block's shared array is the middle third of its row, so that accesses on either side are recognised.
alignas(16) unsigned char shared[MAX_CLUSTER][3 * MAX_SHARED];
ucontext_t scheduler;
char* stacks;
char** addresses;
const lw_call* call;
bool reverse, in_kernel;
int self;
unsigned long long cluster_epoch, block_epochs[MAX_CLUSTER];

[[noreturn]] void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  if (call) fprintf(stderr, " (in %s, block %u, thread %u)", call->name, blockIdx.x, threadIdx.x);
  _exit(1);
}

char* reserve(size_t bytes, int protection) {
  void* memory = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("out of memory");
  return (char*)memory;
}

}  // namespace

extern "C" {
lw_position threadIdx, blockIdx;
unsigned char (*lw_own_shared)[];
}

namespace {

int rank_of(int thread) { return thread / call->threads; }

// An access from another block is ordered only by a cluster barrier.
bool races(const Touch& earlier, int rank) {
  if (earlier.cluster_epoch != cluster_epoch || earlier.thread == self) return false;
  const bool both_local = rank_of(self) == rank && (earlier.thread == SEVERAL || rank_of(earlier.thread) == rank);
  return !both_local || earlier.block_epoch == block_epochs[rank];
}

void check_shared(int rank, long offset, long bytes, bool writes) {
  if (rank >= call->cluster_blocks || offset < 0 || offset + bytes > call->shared_bytes)
    fail("stray %s at byte %ld of %d in shared memory", writes ? "write" : "read", offset, call->shared_bytes);
  const bool is_remote = rank != rank_of(self);
  if (is_remote && !threads[self].waits) fail("race: block %d of the cluster may not have started", rank);
  if (is_remote && threads[rank * call->threads].state == State::ended) fail("race: block %d has ended", rank);
  const Touch now = {cluster_epoch, block_epochs[rank], self};
  for (Shadow* shadow = shadows[rank] + offset; shadow < shadows[rank] + offset + bytes; ++shadow) {
    const bool after_write = races(shadow->write, rank);
    if (after_write || (writes && (races(shadow->read, rank) || races(shadow->remote_read, rank))))
      fail("race on shared memory: byte %ld is %s with no barrier since another thread %s it", shadow - shadows[rank],
           writes ? "written" : "read", after_write ? "wrote" : "read");
    Touch& touch = writes ? shadow->write : is_remote ? shadow->remote_read : shadow->read;
    const bool joins = !writes && !is_remote && races(touch, rank);
    touch = now;
    if (joins) touch.thread = SEVERAL;
  }
}

void check(const void* pointer, long bytes, bool writes) {
  const char* at = (const char*)pointer;
  if (!in_kernel || size_t(at - stacks) < STACK_BYTES * MAX_THREADS) return;
  if (const size_t offset = at - (char*)shared; offset < sizeof shared)
    return check_shared(offset / sizeof shared[0], long(offset % sizeof shared[0]) - MAX_SHARED, bytes, writes);
  for (int n = 0; lw_buffers[n].name; ++n) {
    const lw_buffer& buffer = lw_buffers[n];
    const long offset = at - addresses[n];
    if (offset < -long(MOAT_BYTES) || offset >= buffer.bytes + long(MOAT_BYTES)) continue;
    if (offset < 0 || offset + bytes > buffer.bytes || (writes && buffer.is_input))
      fail("stray %s at byte %ld of %lld in %s", writes ? "write" : "read", offset, buffer.bytes, buffer.name);
    if (call->overlaps && !threads[self].has_awaited_launch)
      fail("race: %s is touched while the launch before may still run", buffer.name);
    return;
  }
}

void on_signal(int number) {
  fail(number == SIGSEGV || number == SIGBUS ? "stray access far from any buffer"
                                             : "a register array was indexed out of range, or an access is misaligned");
}

void pause_as(State state) {
  threads[self].state = state;
  swapcontext(&threads[self].context, &scheduler);
}

void thread_main() {
  call->run((void**)addresses);
  threads[self].state = State::ended;
}

int nth(int n, int count) { return reverse ? count - 1 - n : n; }

int count_in(State state, Thread* first, int count) {
  int found = 0;
  for (Thread* thread = first; thread < first + count; ++thread) found += thread->state == state;
  return found;
}

// Takes one warp as far as it can go, so that it runs as far ahead of the others as the barriers allow.
void run_warp(Thread* lanes) {
  for (;;) {
    for (int n = 0; n < WARP; ++n) {
      self = lanes + nth(n, WARP) - threads;
      threadIdx.x = self % call->threads;
      if (threads[self].state == State::running) swapcontext(&scheduler, &threads[self].context);
    }
    const int shuffling = count_in(State::at_shuffle, lanes, WARP);
    if (!shuffling) return;
    if (shuffling < WARP) fail("hang: only %d lanes of a warp reach a shuffle", shuffling);
    for (int lane = 0; lane < WARP; ++lane) {
      lanes[lane].received = lanes[(lane ^ lanes[lane].lane_mask) % WARP].offered;
      lanes[lane].state = State::running;
    }
  }
}

// Likewise a block, until it ends or waits for its cluster.
void run_block(int rank) {
  Thread* own = threads + rank * call->threads;
  lw_own_shared = (unsigned char(*)[])(shared[rank] + MAX_SHARED);
  for (;; ++block_epochs[rank]) {
    for (int n = 0, warps = call->threads / WARP; n < warps; ++n) run_warp(own + WARP * nth(n, warps));
    const int waiting = count_in(State::at_barrier, own, call->threads);
    if (!waiting) return;
    if (waiting < call->threads) fail("hang: only %d of %d threads reach a barrier", waiting, call->threads);
    for (int t = 0; t < call->threads; ++t) own[t].state = State::running;
  }
}

void run_cluster(long long first_block) {
  const int blocks = call->cluster_blocks, count = blocks * call->threads;
  for (int rank = 0; rank < blocks; ++rank) memset(shared[rank] + MAX_SHARED, POISON, call->shared_bytes);
  for (int t = 0; t < count; ++t) {
    Thread& thread = threads[t];
    if (!thread.context.uc_link) getcontext(&thread.context);
    thread.context.uc_stack = {stacks + t * STACK_BYTES, 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, thread_main, 0);
    thread.arrivals = thread.waits = 0, thread.has_awaited_launch = false, thread.releases = true;
  }
  for (int waiting = count; waiting;) {
    bool orders = true;
    for (int t = 0; t < count; ++t) orders &= threads[t].releases, threads[t].state = State::running;
    cluster_epoch += orders;
    for (int n = 0; n < blocks; ++n) {
      blockIdx.x = first_block + nth(n, blocks);
      run_block(nth(n, blocks));
    }
    waiting = count_in(State::at_cluster_barrier, threads, count);
    if (waiting && waiting < count) fail("hang: only %d of %d threads reach a cluster barrier", waiting, count);
  }
}

void arrive(bool releases) {
  Thread& thread = threads[self];
  if (thread.arrivals++ != thread.waits) fail("hang: a thread arrives twice at a cluster barrier with no wait between");
  thread.releases = releases;
}

void load_buffers() {
  int count = 0;
  while (lw_buffers[count].name) ++count;
  addresses = (char**)calloc(count + 1, sizeof(char*));
  for (int n = 0; n < count; ++n) {
    const lw_buffer& buffer = lw_buffers[n];
    char* start = reserve(buffer.bytes + 2 * MOAT_BYTES + 16, PROT_NONE) + MOAT_BYTES;
    mprotect(start, buffer.bytes + 16, PROT_READ | PROT_WRITE);
    addresses[n] = start + buffer.alignment;  // as badly aligned as the kernel claims to allow
    if (!buffer.is_input) memset(addresses[n], POISON, buffer.bytes);
    else if (fread(addresses[n], 1, buffer.bytes, stdin) != size_t(buffer.bytes)) fail("input %s is short", buffer.name);
  }
}

}  // namespace

extern "C" {
void __syncthreads() { pause_as(State::at_barrier); }

unsigned long long lw_exchange(unsigned long long bits, int lane_mask) {
  threads[self].offered = bits, threads[self].lane_mask = lane_mask;
  pause_as(State::at_shuffle);
  return threads[self].received;
}

void lw_await_previous_launch() { threads[self].has_awaited_launch = true; }
void lw_cluster_announce() { arrive(false); }
void lw_cluster_arrive() { arrive(true); }
void lw_cluster_wait() {
  if (threads[self].arrivals != threads[self].waits + 1) fail("hang: a thread waits for its cluster but has not arrived");
  pause_as(State::at_cluster_barrier);
  ++threads[self].waits;
}
void* lw_mapa(void* at, int rank) { return (char*)at + (rank - rank_of(self)) * long(sizeof shared[0]); }

// Blocks run one after another, so a word that is not there yet would never come on a GPU with room for one block.
long long lw_await(const long long* at) {
  check(at, sizeof *at, false);
  if (!*at) fail("hang: a block waits for a word that no earlier block has written");
  return *at;
}

#define LW_HOOKS(n) \
  void __tsan_read##n(void* at) { check(at, n, false); } \
  void __tsan_write##n(void* at) { check(at, n, true); } \
  void __tsan_unaligned_read##n(void* at) { check(at, n, false); } \
  void __tsan_unaligned_write##n(void* at) { check(at, n, true); }
LW_HOOKS(1) LW_HOOKS(2) LW_HOOKS(4) LW_HOOKS(8) LW_HOOKS(16)
void __tsan_read_range(void* at, long bytes) { check(at, bytes, false); }
void __tsan_write_range(void* at, long bytes) { check(at, bytes, true); }
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  check(from, bytes, false), check(to, bytes, true);
  return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int byte, size_t bytes) { return check(to, bytes, true), memset(to, byte, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}

int main(int, char** arguments) {
  reverse = !strcmp(arguments[1], "reverse");
  static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  for (int number : signals) signal(number, on_signal);
  stacks = reserve(STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE);
  load_buffers();
  in_kernel = true;
  for (call = lw_calls; call->name; ++call)
    for (long long n = 0, clusters = call->blocks / call->cluster_blocks; n < clusters; ++n)
      run_cluster(nth(n, clusters) * (long long)call->cluster_blocks);
  for (int n = 0; lw_buffers[n].name; ++n)
    if (lw_buffers[n].is_output) fwrite(addresses[n], 1, lw_buffers[n].bytes, stdout);
}
