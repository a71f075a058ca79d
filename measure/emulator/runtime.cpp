// Runs emitted kernels on the CPU: one block at a time, its threads as fibers.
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

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 256 << 10, NOBODY = -1, SEVERAL = -2;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t MOAT_BYTES = size_t(1) << 24;  // unmapped space around each buffer, so a stray access is attributed
constexpr unsigned char POISON = 0xff;          // a NaN in every float type

enum class State { running, at_barrier, at_shuffle, ended };
struct Thread { ucontext_t context; State state; unsigned long long offered, received; int lane_mask; };
struct Shadow { unsigned long long epoch; int writer, reader; };

Thread threads[MAX_THREADS];
Shadow shadows[MAX_SHARED];
ucontext_t scheduler;
char* stacks;
char** addresses;
const lw_call* call;
bool reverse, in_kernel;
unsigned long long epoch;  // counts barriers and blocks: accesses within one epoch are not ordered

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
// The kernel's shared array is the middle third of this block, so that accesses on either side are recognised.
alignas(16) unsigned char lw_shared_block[3 * MAX_SHARED];
asm(".globl lw_shared\n.set lw_shared, lw_shared_block + 262144");
static_assert(MAX_SHARED == 262144);
}

namespace {

void check_shared(long offset, long bytes, bool writes) {
  if (offset < 0 || offset + bytes > call->shared_bytes)
    fail("stray %s at byte %ld of %d in shared memory", writes ? "write" : "read", offset, call->shared_bytes);
  const int self = threadIdx.x;
  for (Shadow* shadow = shadows + offset; shadow < shadows + offset + bytes; ++shadow) {
    if (shadow->epoch != epoch) *shadow = {epoch, NOBODY, NOBODY};
    const bool after_write = shadow->writer != NOBODY && shadow->writer != self;
    if (after_write || (writes && shadow->reader != NOBODY && shadow->reader != self))
      fail("race on shared memory: byte %ld is %s with no barrier since another thread %s it", shadow - shadows,
           writes ? "written" : "read", after_write ? "wrote" : "read");
    if (writes) shadow->writer = self;
    else shadow->reader = shadow->reader == NOBODY || shadow->reader == self ? self : SEVERAL;
  }
}

void check(const void* pointer, long bytes, bool writes) {
  const char* at = (const char*)pointer;
  if (!in_kernel || size_t(at - stacks) < STACK_BYTES * MAX_THREADS) return;
  const long shared_offset = at - (char*)lw_shared_block - MAX_SHARED;
  if (-MAX_SHARED <= shared_offset && shared_offset < 2 * MAX_SHARED) return check_shared(shared_offset, bytes, writes);
  for (int n = 0; lw_buffers[n].name; ++n) {
    const lw_buffer& buffer = lw_buffers[n];
    const long offset = at - addresses[n];
    if (offset < -long(MOAT_BYTES) || offset >= buffer.bytes + long(MOAT_BYTES)) continue;
    if (offset < 0 || offset + bytes > buffer.bytes || (writes && buffer.is_input))
      fail("stray %s at byte %ld of %lld in %s", writes ? "write" : "read", offset, buffer.bytes, buffer.name);
    return;
  }
}

void on_signal(int number) {
  fail(number == SIGSEGV || number == SIGBUS ? "stray access far from any buffer"
                                             : "a register array was indexed out of range, or an access is misaligned");
}

void pause_as(State state) {
  Thread& self = threads[threadIdx.x];
  self.state = state;
  swapcontext(&self.context, &scheduler);
}

void thread_main() {
  call->run((void**)addresses);
  threads[threadIdx.x].state = State::ended;
}

int nth(int n, int count) { return reverse ? count - 1 - n : n; }

// Takes one warp as far as it can go, so that it runs as far ahead of the others as the barriers allow.
void run_warp(Thread* lanes) {
  for (;;) {
    int shuffling = 0;
    for (int n = 0; n < WARP; ++n) {
      Thread& lane = lanes[nth(n, WARP)];
      threadIdx.x = &lane - threads;
      if (lane.state == State::running) swapcontext(&scheduler, &lane.context);
      shuffling += lane.state == State::at_shuffle;
    }
    if (!shuffling) return;
    if (shuffling < WARP) fail("hang: only %d lanes of a warp reach a shuffle", shuffling);
    for (int lane = 0; lane < WARP; ++lane) {
      lanes[lane].received = lanes[(lane ^ lanes[lane].lane_mask) % WARP].offered;
      lanes[lane].state = State::running;
    }
  }
}

void run_block() {
  memset(lw_shared_block + MAX_SHARED, POISON, call->shared_bytes);
  for (int t = 0; t < call->threads; ++t) {
    ucontext_t& context = threads[t].context;
    if (!context.uc_link) getcontext(&context);
    context.uc_stack = {stacks + t * STACK_BYTES, 0, STACK_BYTES};
    context.uc_link = &scheduler;
    makecontext(&context, thread_main, 0);
  }
  for (int waiting = call->threads; waiting;) {
    ++epoch;
    for (int t = 0; t < call->threads; ++t) threads[t].state = State::running;
    for (int n = 0, warps = call->threads / WARP; n < warps; ++n) run_warp(threads + WARP * nth(n, warps));
    waiting = 0;
    for (int t = 0; t < call->threads; ++t) waiting += threads[t].state == State::at_barrier;
    if (waiting && waiting < call->threads) fail("hang: only %d of %d threads reach a barrier", waiting, call->threads);
  }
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
  Thread& self = threads[threadIdx.x];
  self.offered = bits, self.lane_mask = lane_mask;
  pause_as(State::at_shuffle);
  return self.received;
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
    for (long long n = 0; n < call->blocks; ++n) {
      blockIdx.x = nth(n, call->blocks);
      run_block();
    }
  for (int n = 0; lw_buffers[n].name; ++n)
    if (lw_buffers[n].is_output) fwrite(addresses[n], 1, lw_buffers[n].bytes, stdout);
}
