// Where a kernel's addresses lead, and the rules for them.
#include <string.h>

#include "machine.h"

// A stamp is an epoch above a thread's number. Atomic accesses all count as one thread's, as they do not race.
enum { THREAD_BITS = 11, SEVERAL = (1 << THREAD_BITS) - 1, ATOMICS = SEVERAL - 1 };
#define INLINE static inline __attribute__((always_inline))

static const char *const VERBS[] = {[LOAD] = "loads", [STORE] = "stores", [ATOMIC] = "updates", [LOAD_FOR_WARP] = "loads"};

void standin_next_epoch(Launch *launch) {
  launch->epoch += 1 << THREAD_BITS;
  if (launch->epoch) return;
  memset(launch->writers, 0, launch->shared_bytes * sizeof(uint32_t));
  memset(launch->readers, 0, launch->shared_bytes * sizeof(uint32_t));
  standin_next_epoch(launch);
}

// Whether the stamps are of one epoch and of different threads.
INLINE uint32_t is_rival(uint32_t stamp, uint32_t own) { return (stamp ^ own) - 1 < SEVERAL; }

_Noreturn static void report_race(Warp *warp, int lane, Access access, uint64_t address, uint32_t own) {
  Launch *launch = warp->launch;
  for (;; address++) {
    int wrote = is_rival(launch->writers[address], own);
    if (!wrote && (access == LOAD || access == LOAD_FOR_WARP || !is_rival(launch->readers[address], own))) continue;
    unsigned other = (wrote ? launch->writers : launch->readers)[address] & SEVERAL;
    const char *verb = wrote ? "wrote" : "read";
#define RACE "a race in shared memory: it %s byte %lu, which "
    if (other >= ATOMICS) standin_fail(warp, lane, RACE "other threads %s since the last barrier", VERBS[access], address, verb);
    standin_fail(warp, lane, RACE "thread %u %s since the last barrier", VERBS[access], address, other, verb);
  }
}

INLINE char *in_shared(Warp *warp, int lane, Access access, int size, uint64_t address) {
  Launch *launch = warp->launch;
  if (address >= launch->shared_bytes || address + size > launch->shared_bytes)
    standin_fail(warp, lane, "out of bounds: it %s %d bytes at %ld of shared memory, which has %zu", VERBS[access], size,
                 address, launch->shared_bytes);
  uint32_t thread = access == ATOMIC ? ATOMICS : access == LOAD_FOR_WARP ? SEVERAL : warp->first_thread + lane;
  uint32_t own = launch->epoch | thread, races = 0;
  uint32_t *restrict writers = launch->writers + address, *restrict readers = launch->readers + address;
  int writes = access == STORE || access == ATOMIC;
  // As loops, these become vector instructions. Unrolled first, they would not.
#define EACH_BYTE _Pragma("GCC unroll 1") for (int at = 0; at < size; at++)
  EACH_BYTE races |= is_rival(writers[at], own);
  if (writes) EACH_BYTE races |= is_rival(readers[at], own);
  if (races) report_race(warp, lane, access, address, own);
  if (writes) EACH_BYTE writers[at] = own;
  else EACH_BYTE readers[at] = is_rival(readers[at], own) ? own | SEVERAL : own;
  return launch->shared + address;
}

static char *in_local(Warp *warp, int lane, Access access, int size, uint64_t address) {
  size_t bytes = warp->launch->request.kernel->local_bytes;
  if (address >= bytes || address + size > bytes)
    standin_fail(warp, lane, "out of bounds: it %s %d bytes at %ld of local memory, which has %zu", VERBS[access], size,
                 address, bytes);
  return warp->local + lane * bytes + address;
}

INLINE int holds(const Range *range, int size, uint64_t address) {
  return address - range->start < range->size && address - range->start + size <= range->size;
}

static Range find_range(Warp *warp, int lane, Access access, int size, uint64_t address) {
  Launch *launch = warp->launch;
  const Range *nearest = launch->ranges;
  for (const Range *range = launch->ranges; range < launch->ranges + launch->range_count; range++) {
    if (holds(range, size, address)) return *range;
    if (__builtin_labs(address - range->start) < __builtin_labs(address - nearest->start)) nearest = range;
  }
  standin_fail(warp, lane, "out of bounds: it %s %d bytes at %ld of the nearest argument, which has %lu", VERBS[access],
               size, address - nearest->start, nearest->size);
}

INLINE void locate(Warp *warp, uint32_t lanes, Space space, Access access, int size, int used, const uint64_t *addresses,
                   char **found) {
  Range range = {0};
  long global_bytes = 0;
  EACH_OF(lanes) {
    uint64_t address = addresses[lane];
    if (address % size) standin_fail(warp, lane, "misaligned: it %s %d bytes at %#lx", VERBS[access], size, address);
    Space its = space != GENERIC ? space : address & SHARED_WINDOW ? SHARED : address & LOCAL_WINDOW ? LOCAL : GLOBAL;
    if (its == SHARED) {
      found[lane] = in_shared(warp, lane, access, used, space == GENERIC ? address - SHARED_WINDOW : address);
    } else if (its == LOCAL) {
      found[lane] = in_local(warp, lane, access, used, space == GENERIC ? address - LOCAL_WINDOW : address);
    } else {
      if (!holds(&range, used, address)) range = find_range(warp, lane, access, used, address);
      found[lane] = range.host + (address - range.start);
      global_bytes += size;
    }
  }
  Counts *counts = &warp->launch->counts;
  if (access != STORE) counts->loaded[__builtin_ctz(size)] += global_bytes;
  if (access == STORE || access == ATOMIC) counts->stored += global_bytes;
}

void standin_locate(Warp *warp, uint32_t lanes, Space space, Access access, int size, int used, const uint64_t *addresses,
                   char **found) {
  static __thread _Alignas(16) char unread[16];
  EACH_OF(~lanes) found[lane] = unread;
  // Each common case gets a loop of its own, in which these are constants.
#define CASE(SPACE, ACCESS, SIZE) \
  if (space == SPACE && access == ACCESS && size == SIZE && used == SIZE) \
    return locate(warp, lanes, SPACE, ACCESS, SIZE, SIZE, addresses, found);
#define CASES(SPACE, ACCESS) CASE(SPACE, ACCESS, 4) CASE(SPACE, ACCESS, 16) CASE(SPACE, ACCESS, 8) CASE(SPACE, ACCESS, 2)
  CASES(GLOBAL, LOAD) CASES(SHARED, LOAD) CASES(GLOBAL, STORE) CASES(SHARED, STORE) CASE(SHARED, LOAD_FOR_WARP, 16)
  locate(warp, lanes, space, access, size, used, addresses, found);
}
