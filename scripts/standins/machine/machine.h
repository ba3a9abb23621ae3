// The machine that executes translated PTX. A kernel is a table of instructions, and an instruction is a function that
// works on the 32 lanes of a warp at once. ../ptx/ writes both.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { LANES = 32, MOST_OPERANDS = 14, MOST_PARAMETERS = 128 };

// A generic address names its space in its top bits. Without any of these it is a global one.
#define SHARED_WINDOW ((uint64_t)1 << 61)
#define LOCAL_WINDOW ((uint64_t)1 << 62)
#define MODULE_WINDOW ((uint64_t)1 << 59)  // the global addresses of a module's own variables

typedef enum { GENERIC, GLOBAL, SHARED, LOCAL } Space;
typedef enum { LOAD, STORE, ATOMIC, LOAD_FOR_WARP } Access;
typedef struct { unsigned x, y, z; } Triple;
typedef struct Warp Warp;

// Registers lie in slots of 32 bits for each lane. One of 64 bits takes two. The first slots hold these.
enum { NO_SLOT, TID, NTID = TID + 3, CTAID = NTID + 3, NCTAID = CTAID + 3, LANEID = NCTAID + 3, WARPID, FIRST_FREE_SLOT };
typedef uint32_t Slot[LANES];

typedef struct Instruction {
  enum { PLAIN, BRANCH, EXIT, BARRIER, COLLECTIVE } kind;
  void (*run)(Warp *, const struct Instruction *);
  int line;
  int guard, is_negated;  // the slot of a predicate
  int members;            // of a collective: the slot of its mask, without which it needs all 32 lanes
  int64_t offset;         // of an address, or the place that a branch goes to
  int operands[MOST_OPERANDS];
} Instruction;

typedef struct { int slot, is_wide; uint64_t bits; } Constant;

typedef struct {
  const char *name;
  const Instruction *code;
  const Constant *constants;  // until NO_SLOT
  const int *parameter_sizes;  // until 0
  int slots, shared_bytes, local_bytes;
  int most_threads;  // or 0
  char *module_data;
  size_t module_bytes;
} Kernel;

typedef struct { const char *kernel; long loaded[5], stored, fma, mul, mma; } Counts;  // loads of 1, 2, 4, 8, 16 bytes

// Global memory that a launch may touch.
typedef struct { uint64_t start, size; char *host; } Range;

typedef struct {
  const Kernel *kernel;
  const char *source;  // the path of the PTX
  Triple grid, threads;
  unsigned dynamic_bytes;
  uint64_t parameters[MOST_PARAMETERS];
} Request;

typedef struct {
  Request request;
  Range ranges[MOST_PARAMETERS + 1];
  int range_count;
  Counts counts;
  char problem[1024];

  Triple block;
  char *shared;
  size_t shared_bytes;
  uint32_t *writers, *readers;  // for each byte of shared memory, its latest user: see memory.c
  uint32_t epoch;               // changes at each barrier
  void *escape;                 // a jmp_buf
} Launch;

struct Warp {
  _Alignas(64) Slot active;  // `mask`, with a word for each lane
  uint32_t mask;             // the lanes that execute this instruction
  Slot *slots;
  char *local;
  Launch *launch;
  const Instruction *instruction;
  int first_thread;
  uint32_t present, live, at_barrier, at_collective;  // sets of lanes
  uint32_t places[LANES];                             // where each lane goes on
};

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_OF(lanes) for (uint32_t rest = (lanes), lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

// Returns 0, or else leaves the rule that was broken in `problem`.
int standin_execute(Launch *launch);
_Noreturn void standin_fail(Warp *warp, int lane, const char *format, ...) __attribute__((format(printf, 3, 4)));
// Check and count an access, and find where each of these lanes' bytes are. The other lanes get bytes that nobody reads.
// Only the first `used` bytes have to exist: LLVM loads three words as four where the alignment makes that harmless.
void standin_locate(Warp *warp, uint32_t lanes, Space space, Access access, int size, int used, const uint64_t *addresses,
                    char **found);
void standin_next_epoch(Launch *launch);
