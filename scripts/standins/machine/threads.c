// Running a launch: one block after another, and within a block one warp at a time, from barrier to barrier.
#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"
#include "poison.h"

void standin_fail(Warp *warp, int lane, const char *format, ...) {
  Launch *launch = warp->launch;
  char rule[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(rule, sizeof rule, format, arguments);
  va_end(arguments);
  snprintf(launch->problem, sizeof launch->problem, "%s (thread %d of block %u,%u,%u at %s:%d)", rule,
           warp->first_thread + lane, launch->block.x, launch->block.y, launch->block.z, launch->request.source,
           warp->instruction->line);
  longjmp(*(jmp_buf *)launch->escape, 1);
}

static uint32_t lanes_where(const Slot predicate) {
  uint32_t lanes = 0;
  EACH_LANE lanes |= (predicate[lane] & 1) << lane;
  return lanes;
}

static uint32_t lanes_at(const Warp *warp, uint32_t place) {
  uint32_t lanes = 0;
  EACH_LANE lanes |= (uint32_t)(warp->places[lane] == place) << lane;
  return lanes;
}

static uint32_t earliest_place(const Warp *warp, uint32_t lanes) {
  uint32_t earliest = UINT32_MAX;
  EACH_OF(lanes) if (warp->places[lane] < earliest) earliest = warp->places[lane];
  return earliest;
}

static void move(Warp *warp, uint32_t lanes, uint32_t place) {
  EACH_LANE warp->places[lane] = lanes >> lane & 1 ? place : warp->places[lane];
}

static inline void perform(Warp *warp, const Instruction *instruction, uint32_t lanes) {
  if (warp->mask != lanes) EACH_LANE warp->active[lane] = lanes >> lane & 1;
  warp->mask = lanes;
  warp->instruction = instruction;
  instruction->run(warp, instruction);
}

static uint32_t lanes_needed(const Warp *warp, const Instruction *collective, uint32_t arrived) {
  if (!collective->members) return UINT32_MAX;
  uint32_t named = 0;
  EACH_OF(arrived) named |= warp->slots[collective->members][lane];
  return named & warp->present;
}

// Lanes wait at a shuffle or a matrix instruction until all that it needs are there.
static void arrive(Warp *warp, uint32_t lanes, uint32_t place) {
  const Instruction *collective = warp->launch->request.kernel->code + place;
  uint32_t arrived = lanes | (warp->at_collective & lanes_at(warp, place));
  if (lanes_needed(warp, collective, arrived) & ~arrived) {
    warp->at_collective |= lanes;
    move(warp, lanes, place);
  } else {
    warp->at_collective &= ~arrived;
    perform(warp, collective, arrived);
    move(warp, arrived, place + 1);
  }
}

// Run lanes that are at one place, until they part, stop or reach the `limit`, where others of their warp are.
static void run_together(Warp *warp, uint32_t group, uint32_t place, uint32_t limit) {
  const Instruction *code = warp->launch->request.kernel->code;
  while (place < limit) {
    const Instruction *instruction = code + place;
    uint32_t lanes = group;
    if (instruction->guard) lanes &= lanes_where(warp->slots[instruction->guard]) ^ -instruction->is_negated;
    if (!lanes) {
      place++;
    } else if (instruction->kind == PLAIN || (instruction->kind == COLLECTIVE && lanes == UINT32_MAX)) {
      perform(warp, instruction, lanes);
      place++;
    } else if (instruction->kind == BRANCH && lanes == group) {
      place = instruction->offset;
    } else {
      move(warp, group, place + 1);
      if (instruction->kind == BRANCH) move(warp, lanes, instruction->offset);
      if (instruction->kind == EXIT) warp->live &= ~lanes;
      if (instruction->kind == BARRIER) warp->at_barrier |= lanes;
      if (instruction->kind == COLLECTIVE) arrive(warp, lanes, place);
      return;
    }
  }
  move(warp, group, place);
}

// Until every lane has ended or is at a barrier. Those that are furthest behind go first, so that lanes meet again.
static void run_warp(Warp *warp) {
  for (uint32_t ready; (ready = warp->live & ~warp->at_barrier & ~warp->at_collective);) {
    uint32_t place = warp->places[__builtin_ctz(ready)];
    if (ready & ~lanes_at(warp, place)) place = earliest_place(warp, ready);
    uint32_t group = ready & lanes_at(warp, place);
    run_together(warp, group, place, earliest_place(warp, ready & ~group));
  }
  if (!warp->at_collective) return;
  int lane = __builtin_ctz(warp->at_collective);
  warp->instruction = warp->launch->request.kernel->code + warp->places[lane];
  uint32_t arrived = warp->at_collective & lanes_at(warp, warp->places[lane]);
  int missing = __builtin_ctz(lanes_needed(warp, warp->instruction, arrived) & ~arrived);
  standin_fail(warp, lane, "not all threads reach an instruction of the whole warp: thread %d does not",
               warp->first_thread + missing);
}

// Returns whether any thread was at a barrier. Then all must be at the same one.
static int pass_barrier(Warp *warps, int count) {
  Warp *waiting = warps;
  while (waiting < warps + count && !waiting->at_barrier) waiting++;
  if (waiting == warps + count) return 0;
  int lane = __builtin_ctz(waiting->at_barrier);
  uint32_t after = waiting->places[lane];
  waiting->instruction = waiting->launch->request.kernel->code + after - 1;
  for (Warp *warp = warps; warp < warps + count; warp++) {
    uint32_t missing = warp->present & ~(warp->at_barrier & lanes_at(warp, after));
    if (missing)
      standin_fail(waiting, lane, "not all threads reach a barrier: thread %d does not", warp->first_thread + __builtin_ctz(missing));
    warp->at_barrier = 0;
  }
  return 1;
}

static void set_triple(Slot *slots, int lane, Triple triple) {
  slots[0][lane] = triple.x;
  slots[1][lane] = triple.y;
  slots[2][lane] = triple.z;
}

static Triple unravel(uint64_t number, Triple sizes) {
  return (Triple){number % sizes.x, number / sizes.x % sizes.y, number / sizes.x / sizes.y};
}

static void run_block(Launch *launch, Warp *warps, int count) {
  poison(launch->shared, launch->shared_bytes);
  for (Warp *warp = warps; warp < warps + count; warp++) {
    poison(warp->local, LANES * launch->request.kernel->local_bytes);
    EACH_LANE set_triple(warp->slots + CTAID, lane, launch->block);
    warp->live = warp->present;
    move(warp, UINT32_MAX, 0);
  }
  do {
    standin_next_epoch(launch);
    for (int index = count; index--;) run_warp(warps + index);
  } while (pass_barrier(warps, count));
}

static void create_warp(Warp *warp, Launch *launch, int index, int threads) {
  const Request *request = &launch->request;
  const Kernel *kernel = request->kernel;
  *warp = (Warp){.launch = launch, .first_thread = index * LANES, .local = malloc(LANES * kernel->local_bytes)};
  warp->slots = aligned_alloc(sizeof(Slot), kernel->slots * sizeof(Slot));
  poison(warp->slots, kernel->slots * sizeof(Slot));
  EACH_LANE {
    warp->present |= (uint32_t)(warp->first_thread + lane < threads) << lane;
    set_triple(warp->slots + TID, lane, unravel(warp->first_thread + lane, request->threads));
    set_triple(warp->slots + NTID, lane, request->threads);
    set_triple(warp->slots + NCTAID, lane, request->grid);
    warp->slots[LANEID][lane] = lane;
    warp->slots[WARPID][lane] = index;
  }
  for (const Constant *constant = kernel->constants; constant->slot; constant++) {
    void *slot = warp->slots + constant->slot;
    if (constant->is_wide) EACH_LANE ((uint64_t *)slot)[lane] = constant->bits;
    else EACH_LANE ((uint32_t *)slot)[lane] = constant->bits;
  }
}

// A GPU promises no order of blocks or of warps, so they run in the one that a careless kernel expects least.
static int run_grid(Launch *launch, Warp *warps, int count) {
  jmp_buf escape;
  launch->escape = &escape;
  if (setjmp(escape)) return 1;
  Triple grid = launch->request.grid;
  for (uint64_t block = (uint64_t)grid.x * grid.y * grid.z; block--;) {
    launch->block = unravel(block, grid);
    run_block(launch, warps, count);
  }
  return 0;
}

int standin_execute(Launch *launch) {
  const Request *request = &launch->request;
  int threads = request->threads.x * request->threads.y * request->threads.z, count = (threads + LANES - 1) / LANES;
  Warp warps[count];
  for (int index = 0; index < count; index++) create_warp(warps + index, launch, index, threads);
  launch->shared_bytes = request->kernel->shared_bytes + request->dynamic_bytes;
  launch->shared = malloc(launch->shared_bytes);
  launch->writers = calloc(launch->shared_bytes, sizeof(uint32_t));
  launch->readers = calloc(launch->shared_bytes, sizeof(uint32_t));
  fesetenv(FE_DFL_ENV);  // The thread that made this one may have flushed subnormal numbers.

  int failed = run_grid(launch, warps, count);

  for (Warp *warp = warps; warp < warps + count; warp++) free(warp->slots), free(warp->local);
  free(launch->shared), free(launch->writers), free(launch->readers);
  return failed;
}
