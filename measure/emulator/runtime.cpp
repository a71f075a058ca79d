// Runs emitted kernels on the CPU: one cluster at a time (most are one block), its threads as fibers.
//
// Usage: runner forward|reverse BUFFER... Standard input has the inputs' bytes. Standard output gets those of the buffers
// with these numbers, and last the extent of an axis that an index was out of range for, or 0.
// Forward, asynchronous work ends as early as it can. In reverse, it ends as late.
#include "asynchronous.h"
#include "matrices.h"
#include "memory_checks.h"

namespace {

char* reserve(size_t bytes, int protection) {
  void* memory = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("out of memory");
  return (char*)memory;
}

void on_signal(int number) {
  fail(number == SIGSEGV || number == SIGBUS ? "stray access far from any buffer"
                                             : "a register array was indexed out of range, or an access is misaligned");
}

void thread_main() {
  call->run((void**)addresses);
  require_nothing_pending();
  pause_as(State::ended);
}

[[gnu::noinline]] void run_thread() {
  Thread& thread = threads[self];
  if (_setjmp(scheduler)) return;
  if (thread.has_started) _longjmp(thread.paused, 1);
  thread.has_started = true, setcontext(&thread.context);
}

int nth(int n, int count) { return reverse ? count - 1 - n : n; }

int count_in(State state, Thread* first, int count) {
  int found = 0;
  for (Thread* thread = first; thread < first + count; ++thread) found += thread->state == state;
  return found;
}

void resume(Thread* first, int count) {
  for (Thread* thread = first; thread < first + count; ++thread) thread->state = State::running;
}

// Takes one warp as far as it can go, so that it runs as far ahead of the others as the barriers allow.
bool run_warp(Thread* lanes) {
  for (bool moved = false;; resume(lanes, WARP)) {
    for (int n = 0; n < WARP; ++n) {
      self = lanes + nth(n, WARP) - threads;
      threadIdx.x = self % call->threads;
      const Thread& thread = threads[self];
      const bool is_released = thread.state == State::at_mbarrier && has_completed(thread.awaited, thread.awaited_phase);
      if (thread.state == State::running || thread.state == State::yielded || is_released)
        moved = true, run_thread();
    }
    if (count_in(State::at_warp_barrier, lanes, WARP) < WARP) return moved;
  }
}

// Runs each warp of a block in the same way, and releases each barrier that all its threads reach.
bool run_block(int rank) {
  Thread* own = threads + rank * call->threads;
  lw_own_shared = (unsigned char(*)[])shared_of(rank);
  bool moved = false;
  for (;; ++block_epochs[rank]) {
    for (int n = 0, warps = call->threads / WARP; n < warps; ++n) moved |= run_warp(own + WARP * nth(n, warps));
    const int count = own->barrier_threads;
    if (own->state != State::at_barrier || count_in(State::at_barrier, own, count) < count) return moved;
    resume(own, count);
  }
}

[[noreturn]] void explain_hang(int count) {
  for (Thread* lanes = threads; lanes < threads + count; lanes += WARP)
    if (const int n = count_in(State::at_warp_barrier, lanes, WARP); n && !count_in(State::at_mbarrier, lanes, WARP))
      fail("hang: only %d lanes of a warp reach a shuffle or a warp barrier", n);
  if (const int n = count_in(State::at_mbarrier, threads, count)) fail("hang: %d threads wait for an mbarrier", n);
  for (Thread* own = threads; own < threads + count; own += call->threads)
    if (const int n = count_in(State::at_barrier, own, call->threads))
      fail("hang: only %d of %d threads reach a barrier", n, call->threads);
  fail("hang: only %d of %d threads reach a cluster barrier", count_in(State::at_cluster_barrier, threads, count), count);
}

void run_cluster(long long first_block) {
  const int blocks = call->cluster_blocks, count = blocks * call->threads;
  for (int rank = 0; rank < blocks; ++rank) memset(shared_of(rank), POISON, call->shared_bytes);
  for (int t = 0; t < count; ++t) {
    Thread& thread = threads[t];
    if (!thread.context.uc_stack.ss_sp) {
      getcontext(&thread.context);
      // A kernel's registers lie at the top of its stack. Fresh pages are zero, which would hide an unset accumulator.
      memset(stacks + (t + 1) * STACK_BYTES - POISONED_STACK_BYTES, POISON, POISONED_STACK_BYTES);
    }
    thread.context.uc_stack = {stacks + t * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&thread.context, thread_main, 0);
    thread.arrivals = thread.waits = thread.exchanges = 0;
    thread.has_started = thread.has_awaited_launch = thread.may_multiply = false;
  }
  ++cluster_epoch, resume(threads, count);
  while (count_in(State::ended, threads, count) < count) {
    bool moved = false;
    for (int n = 0; n < blocks; ++n) {
      blockIdx.x = first_block + nth(n, blocks);
      moved |= run_block(nth(n, blocks));
    }
    if (count_in(State::at_cluster_barrier, threads, count) == count) {
      bool orders = true;
      for (int t = 0; t < count; ++t) orders &= threads[t].releases;
      cluster_epoch += orders, resume(threads, count);
    } else if (!moved && !land_a_tile()) {
      explain_hang(count);
    }
  }
  if (land_a_tile()) fail("race: a block ends while the TMA still writes to it");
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
long long lw_overrun_extent;

void lw_barrier(int count) { threads[self].barrier_threads = count, pause_as(State::at_barrier); }
void __syncthreads() { lw_barrier(call->threads); }
void lw_sync_warp() { WarpExchange({}); }

unsigned long long lw_exchange(unsigned long long bits, int lane_mask) {
  const WarpExchange lanes({bits});
  return lanes[(lanes.lane ^ lane_mask) % WARP].bits;
}

void lw_set_registers(int count, bool) {
  if (call->threads % (4 * WARP) || count % 8 || count < 24 || count > 256) fail("setmaxnreg cannot give %d", count);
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
}

double lw_scalar(int number) {
  char name[32];
  snprintf(name, sizeof name, "LW_SCALAR%d", number);
  return strtod(getenv(name), nullptr);
}

int main(int count, char** arguments) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // a kernel that hangs must not outlive a caller that is killed
  reverse = !strcmp(arguments[1], "reverse");
  static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  for (int number : signals) signal(number, on_signal);
  stacks = reserve(STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE);
  load_buffers();
  in_kernel = true;
  for (call = lw_calls; call->name; ++call)
    for (long long n = 0, clusters = call->blocks / call->cluster_blocks; n < clusters; ++n)
      run_cluster(nth(n, clusters) * (long long)call->cluster_blocks);
  for (int argument = 2; argument < count; ++argument) {
    const int n = atoi(arguments[argument]);
    fwrite(addresses[n], 1, lw_buffers[n].bytes, stdout);
  }
  fwrite(&lw_overrun_extent, sizeof lw_overrun_extent, 1, stdout);
}
