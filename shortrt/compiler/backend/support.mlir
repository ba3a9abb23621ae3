// What every host program shares. A call records all its work in one command buffer, which is submitted when the call
// ends or when the host needs a number from the device. Type names stand for references to the HAL's objects.

vm.import private @hal.allocator.allocate(%allocator: ALLOCATOR, %queues: i64, %memory: i32, %usage: i32, %size: i64) -> BUFFER
vm.import private @hal.allocator.import(%allocator: ALLOCATOR, %try: i32, %queues: i64, %memory: i32, %usage: i32, %data: !vm.buffer, %offset: i64, %size: i64) -> BUFFER
vm.import private @hal.buffer.assert(%buffer: BUFFER, %name: !vm.buffer, %allocator: ALLOCATOR, %size: i64, %memory: i32, %usage: i32)
vm.import private @hal.buffer.load(%buffer: BUFFER, %offset: i64, %size: i32) -> i32
vm.import private @hal.buffer.store(%value: i32, %buffer: BUFFER, %offset: i64, %size: i32)
vm.import private @hal.buffer_view.assert(%view: VIEW, %name: !vm.buffer, %element: i32, %encoding: i32, %shape: i64 ...)
vm.import private @hal.buffer_view.buffer(%view: VIEW) -> BUFFER
vm.import private @hal.buffer_view.create(%buffer: BUFFER, %offset: i64, %size: i64, %element: i32, %encoding: i32, %shape: i64 ...) -> VIEW
vm.import private @hal.buffer_view.dim(%view: VIEW, %axis: i32) -> i64
vm.import private @hal.command_buffer.copy_buffer(%commands: COMMANDS, %slot: i32, %other: i32, %source: BUFFER, %from: i64, %target: BUFFER, %to: i64, %size: i64, %flags: i64)
vm.import private @hal.command_buffer.create(%device: DEVICE, %mode: i32, %kinds: i32, %queues: i64, %slots: i32) -> COMMANDS attributes {minimum_version = 6 : i32}
vm.import private @hal.command_buffer.dispatch(%commands: COMMANDS, %executable: EXECUTABLE, %function: i64, %x: i32, %y: i32, %z: i32, %flags: i64, %constants: i32 ..., %bindings: tuple<i32, i32, BUFFER, i64, i64> ...) attributes {minimum_version = 7 : i32}
vm.import private @hal.command_buffer.execution_barrier(%commands: COMMANDS, %before: i32, %after: i32, %flags: i64)
vm.import private @hal.command_buffer.finalize(%commands: COMMANDS)
vm.import private @hal.command_buffer.update_buffer(%commands: COMMANDS, %data: !vm.buffer, %from: i64, %target: BUFFER, %to: i64, %size: i64, %slot: i32, %flags: i64)
vm.import private @hal.device.allocator(%device: DEVICE) -> ALLOCATOR
vm.import private @hal.device.query.i64(%device: DEVICE, %category: !vm.buffer, %key: !vm.buffer) -> (i32, i64)
vm.import private @hal.device.queue.alloca(%device: DEVICE, %queues: i64, %wait: FENCE, %signal: FENCE, %pool: i64, %memory: i32, %usage: i32, %size: i64, %flags: i64) -> BUFFER
vm.import private @hal.device.queue.execute(%device: DEVICE, %queues: i64, %wait: FENCE, %signal: FENCE, %commands: COMMANDS, %flags: i64)
vm.import private @hal.device.queue.read(%device: DEVICE, %queues: i64, %wait: FENCE, %signal: FENCE, %file: FILE, %from: i64, %target: BUFFER, %to: i64, %size: i64, %flags: i64)
vm.import private @hal.devices.get(%number: i32) -> DEVICE
vm.import private @hal.ex.file.from_memory(%device: DEVICE, %queues: i64, %access: i32, %data: !vm.buffer, %offset: i64, %size: i64, %flags: i32) -> FILE
vm.import private @hal.executable.create(%device: DEVICE, %queues: i64, %format: !vm.buffer, %data: !vm.buffer, %constants: !vm.buffer) -> EXECUTABLE
vm.import private @hal.executable.lookup.function(%executable: EXECUTABLE, %name: !vm.buffer) -> i64 attributes {minimum_version = 7 : i32}
vm.import private @hal.fence.await(%milliseconds: i32, %flags: i64, %fences: FENCE ...) -> i32 attributes {vm.yield}
vm.import private @hal.fence.create(%device: DEVICE, %flags: i64) -> FENCE
vm.import private @hal.fence.query(%fence: FENCE) -> i32

vm.global.ref private mutable @device : DEVICE
vm.global.ref private mutable @allocator : ALLOCATOR
vm.global.ref private mutable @recycler : ALLOCATOR
vm.global.i64 private mutable @workers : i64
vm.global.ref private mutable @commands : COMMANDS
vm.global.ref private mutable @wait : FENCE  // what they will wait for
vm.global.i64 private mutable @held : i64  // bytes that they keep alive
vm.global.ref private mutable @status : BUFFER  // 0, or the number of the call's first fault
vm.global.ref private mutable @arena : BUFFER
vm.global.i64 private mutable @arena_size : i64
vm.global.ref private mutable @arena_free : FENCE  // the end of the last call that used it
vm.global.i32 private mutable @arena_busy : i32
vm.global.ref private mutable @next_tape : LIST
vm.global.ref private mutable @tape : LIST  // if the runtime wants this call's command buffers, and what the host reads
vm.global.ref private mutable @next_recorder : DEVICE
vm.global.ref private mutable @recorder : DEVICE  // if this call only records, which `support_gpu.mlir` is for

vm.func private @only_records() -> i32 {
  %recorder = vm.global.load.ref @recorder : DEVICE
  %only_records = vm.cmp.nz.ref %recorder : DEVICE
  vm.return %only_records : i32
}

vm.func private @allocate(%memory: i32, %usage: i32, %size: i64) -> BUFFER attributes {noinline} {
  %allocator = vm.global.load.ref @allocator : ALLOCATOR
  %any = vm.const.i64 -1
  %buffer = vm.call @hal.allocator.allocate(%allocator, %any, %memory, %usage, %size) : (ALLOCATOR, i64, i32, i32, i64) -> BUFFER
  vm.return %buffer : BUFFER
}

vm.func private @on_device(%size: i64) -> BUFFER {
  %memory = vm.const.i32 DEVICE_MEMORY
  %usage = vm.const.i32 DEVICE_USAGE
  %buffer = vm.call @allocate(%memory, %usage, %size) : (i32, i32, i64) -> BUFFER
  vm.return %buffer : BUFFER
}

vm.func private @on_host(%size: i64) -> BUFFER {
  %memory = vm.const.i32 HOST_MEMORY
  %usage = vm.const.i32 HOST_USAGE
  %buffer = vm.call @allocate(%memory, %usage, %size) : (i32, i32, i64) -> BUFFER
  vm.return %buffer : BUFFER
}

// Each call that runs gets a status of its own, which the runtime may read when later calls have begun.
vm.func private @new_status() attributes {noinline} {
  %only_records = vm.call @only_records() : () -> i32
  vm.cond_br %only_records, ^done, ^make
^make:
  %size = vm.const.i64 4
  %word = vm.const.i32 4
  %start = vm.const.i64 0
  %no_fault = vm.const.i32 0
  %status = vm.call @on_host(%size) : (i64) -> BUFFER
  vm.call @hal.buffer.store(%no_fault, %status, %start, %word) : (i32, BUFFER, i64, i32) -> ()
  vm.global.store.ref %status, @status : BUFFER
  vm.br ^done
^done:
  vm.return
}

vm.func private @fence() -> FENCE {
  %device = vm.global.load.ref @device : DEVICE
  %none = vm.const.i64 0
  %fence = vm.call @hal.fence.create(%device, %none) : (DEVICE, i64) -> FENCE
  vm.return %fence : FENCE
}

vm.func private @await(%fence: FENCE) attributes {noinline} {
  %forever = vm.const.i32 -1
  %none = vm.const.i64 0
  %status = vm.call.variadic @hal.fence.await(%forever, %none, [%fence]) : (i32, i64, FENCE ...) -> i32
  vm.cond_fail %status, "failed to wait for the device"
  vm.return
}

// A buffer of its own. The queue's pool neither zeroes memory nor returns it to the system, but takes a step of the queue.
vm.func private @buffer(%size: i64) -> BUFFER attributes {noinline} {
  %held = vm.global.load.i64 @held : i64
  %more = vm.add.i64 %held, %size : i64
  vm.global.store.i64 %more, @held : i64
  %least = vm.const.i64 POOLED_FROM
  %is_small = vm.cmp.lt.i64.s %size, %least : i64
  %only_records = vm.call @only_records() : () -> i32
  %needs_no_queue = vm.or.i32 %is_small, %only_records : i32
  vm.cond_br %needs_no_queue, ^at_once, ^large
^at_once:
  %small = vm.call @on_device(%size) : (i64) -> BUFFER
  vm.return %small : BUFFER
^large:
  %any = vm.const.i64 -1
  %memory = vm.const.i32 DEVICE_MEMORY
  %usage = vm.const.i32 DEVICE_USAGE
  %recycler = vm.global.load.ref @recycler : ALLOCATOR
  %recycles = vm.cmp.nz.ref %recycler : ALLOCATOR
  vm.cond_br %recycles, ^recycled, ^pooled
^recycled:
  // It matches exact sizes, and a decoder's results grow from call to call. So there are 8 sizes to an octave.
  %zeros = vm.ctlz.i64 %size : i64
  %shift = vm.trunc.i64.i32 %zeros : i64 -> i32
  %top = vm.const.i64 0x0FFFFFFFFFFFFFFF
  %slack = vm.shr.i64.u %top, %shift : i64
  %last = vm.add.i64 %size, %any : i64
  %end = vm.or.i64 %last, %slack : i64
  %rounded = vm.sub.i64 %end, %any : i64
  %used = vm.call @hal.allocator.allocate(%recycler, %any, %memory, %usage, %rounded) : (ALLOCATOR, i64, i32, i32, i64) -> BUFFER
  vm.return %used : BUFFER
^pooled:
  %device = vm.global.load.ref @device : DEVICE
  %wait = vm.global.load.ref @wait : FENCE
  %ready = vm.call @fence() : () -> FENCE
  %none = vm.const.i64 0
  %large = vm.call @hal.device.queue.alloca(%device, %any, %wait, %ready, %none, %memory, %usage, %size, %none) : (DEVICE, i64, FENCE, FENCE, i64, i32, i32, i64, i64) -> BUFFER
  vm.global.store.ref %ready, @wait : FENCE
  vm.return %large : BUFFER
}

// On a CPU the runtime offers a pool that takes no such step, or takes it back with null.
vm.export @RECYCLE
vm.func @RECYCLE(%recycler: ALLOCATOR) {
  vm.global.store.ref %recycler, @recycler : ALLOCATOR
  vm.return
}

// While an earlier call still runs, this one gets memory of its own. To wait for that call would be to fail with it.
vm.func private @working_memory(%size: i64) -> BUFFER attributes {noinline} {
  %is_busy = vm.global.load.i32 @arena_busy : i32
  vm.cond_br %is_busy, ^apart, ^shared
^apart:
  %own = vm.call @buffer(%size) : (i64) -> BUFFER
  vm.return %own : BUFFER
^shared:
  %room = vm.global.load.i64 @arena_size : i64
  %is_short = vm.cmp.lt.i64.s %room, %size : i64
  vm.cond_br %is_short, ^grow, ^done
^grow:
  vm.call @drop_arena() : () -> ()
  %larger = vm.call @on_device(%size) : (i64) -> BUFFER
  vm.global.store.ref %larger, @arena : BUFFER
  vm.global.store.i64 %size, @arena_size : i64
  vm.br ^done
^done:
  %arena = vm.global.load.ref @arena : BUFFER
  vm.return %arena : BUFFER
}

vm.func private @drop_arena() attributes {noinline} {
  %nothing = vm.const.ref.zero : BUFFER
  %zero = vm.const.i64 0
  vm.global.store.ref %nothing, @arena : BUFFER
  vm.global.store.i64 %zero, @arena_size : i64
  vm.return
}

vm.export @KEEP
vm.func @KEEP(%tape: LIST) {
  vm.global.store.ref %tape, @next_tape : LIST
  vm.return
}

// Gives the tape and a new place at its end, or else null.
vm.func private @extend_tape() -> (LIST, i32) attributes {noinline} {
  %tape = vm.global.load.ref @tape : LIST
  %one = vm.const.i32 1
  %is_kept = vm.cmp.nz.ref %tape : LIST
  vm.cond_br %is_kept, ^extend, ^done(%one : i32)
^extend:
  %length = vm.list.size %tape : (LIST) -> i32
  %longer = vm.add.i32 %length, %one : i32
  vm.list.resize %tape, %longer : (LIST, i32)
  vm.br ^done(%length : i32)
^done(%at: i32):
  vm.return %tape, %at : LIST, i32
}

vm.func private @record(%wait: FENCE) attributes {noinline} {
  %own_device = vm.global.load.ref @device : DEVICE
  %recorder = vm.global.load.ref @recorder : DEVICE
  %only_records = vm.call @only_records() : () -> i32
  %device = vm.select.ref %only_records, %recorder, %own_device : DEVICE
  %tape = vm.global.load.ref @tape : LIST
  %no_tape = vm.const.ref.zero : LIST
  %once = vm.cmp.eq.ref %tape, %no_tape : LIST
  %kinds = vm.const.i32 3
  %any = vm.const.i64 -1
  %slots = vm.const.i32 0
  %zero = vm.const.i64 0
  %commands = vm.call @hal.command_buffer.create(%device, %once, %kinds, %any, %slots) : (DEVICE, i32, i32, i64, i32) -> COMMANDS
  vm.global.store.ref %commands, @commands : COMMANDS
  vm.global.store.ref %wait, @wait : FENCE
  vm.global.store.i64 %zero, @held : i64
  vm.return
}

vm.func private @submit(%signal: FENCE) attributes {noinline} {
  %device = vm.global.load.ref @device : DEVICE
  %commands = vm.global.load.ref @commands : COMMANDS
  %wait = vm.global.load.ref @wait : FENCE
  %any = vm.const.i64 -1
  %none = vm.const.i64 0
  %no_commands = vm.const.ref.zero : COMMANDS
  %no_fence = vm.const.ref.zero : FENCE
  vm.global.store.ref %no_commands, @commands : COMMANDS
  vm.global.store.ref %no_fence, @wait : FENCE
  vm.call @hal.command_buffer.finalize(%commands) : (COMMANDS) -> ()
  %only_records = vm.call @only_records() : () -> i32
  vm.cond_br %only_records, ^note, ^run
^run:
  vm.call @hal.device.queue.execute(%device, %any, %wait, %signal, %commands, %none) : (DEVICE, i64, FENCE, FENCE, COMMANDS, i64) -> ()
  vm.br ^note
^note:
  %tape, %at = vm.call @extend_tape() : () -> (LIST, i32)
  %is_kept = vm.cmp.nz.ref %tape : LIST
  vm.cond_br %is_kept, ^keep, ^done
^keep:
  vm.list.set.ref %tape, %at, %commands : (LIST, i32, COMMANDS)
  vm.br ^done
^done:
  vm.return
}

vm.export @REPLAY
vm.func @REPLAY(%commands: COMMANDS) {
  %device = vm.global.load.ref @device : DEVICE
  %any = vm.const.i64 -1
  %none = vm.const.i64 0
  %no_fence = vm.const.ref.zero : FENCE
  %done = vm.call @fence() : () -> FENCE
  vm.call @hal.device.queue.execute(%device, %any, %no_fence, %done, %commands, %none) : (DEVICE, i64, FENCE, FENCE, COMMANDS, i64) -> ()
  vm.call @await(%done) : (FENCE) -> ()
  vm.return
}

vm.func private @begin(%wait: FENCE) attributes {noinline} {
  %tape = vm.global.load.ref @next_tape : LIST
  %no_tape = vm.const.ref.zero : LIST
  vm.global.store.ref %tape, @tape : LIST
  vm.global.store.ref %no_tape, @next_tape : LIST
  %recorder = vm.global.load.ref @next_recorder : DEVICE
  %no_recorder = vm.const.ref.zero : DEVICE
  vm.global.store.ref %recorder, @recorder : DEVICE
  vm.global.store.ref %no_recorder, @next_recorder : DEVICE
  %no = vm.const.i32 0
  vm.global.store.i32 %no, @arena_busy : i32
  %only_records = vm.call @only_records() : () -> i32
  vm.cond_br %only_records, ^done, ^runs
^runs:
  %free = vm.global.load.ref @arena_free : FENCE
  %was_used = vm.cmp.nz.ref %free : FENCE
  vm.cond_br %was_used, ^ask, ^done
^ask:
  %state = vm.call @hal.fence.query(%free) : (FENCE) -> i32
  %deferred = vm.const.i32 17
  %is_busy = vm.cmp.eq.i32 %state, %deferred : i32
  vm.global.store.i32 %is_busy, @arena_busy : i32
  %has_failed = vm.select.i32 %is_busy, %no, %state : i32
  vm.cond_br %has_failed, ^abandon, ^done
^abandon:  // Some of that call's work may still be running.
  vm.call @drop_arena() : () -> ()
  vm.br ^done
^done:
  vm.call @record(%wait) : (FENCE) -> ()
  vm.return
}

vm.func private @end(%signal: FENCE) attributes {noinline} {
  vm.call @submit(%signal) : (FENCE) -> ()
  %no_tape = vm.const.ref.zero : LIST
  vm.global.store.ref %no_tape, @tape : LIST
  %is_busy = vm.global.load.i32 @arena_busy : i32
  %only_records = vm.call @only_records() : () -> i32
  %leaves_arena = vm.or.i32 %is_busy, %only_records : i32
  vm.cond_br %leaves_arena, ^done, ^claim
^claim:
  vm.global.store.ref %signal, @arena_free : FENCE
  vm.br ^done
^done:
  vm.return
}

// Run all that has been recorded, and start anew.
vm.func private @catch_up() attributes {noinline} {
  %only_records = vm.call @only_records() : () -> i32
  vm.cond_fail %only_records, "a call that waits for the device cannot be recorded"
  %done = vm.call @fence() : () -> FENCE
  vm.call @submit(%done) : (FENCE) -> ()
  vm.call @await(%done) : (FENCE) -> ()
  vm.call @raise_fault() : () -> ()
  %no_fence = vm.const.ref.zero : FENCE
  vm.call @record(%no_fence) : (FENCE) -> ()
  vm.return
}

// After a round of a loop. Its commands keep their buffers alive, and take memory themselves.
vm.func private @limit_memory() attributes {noinline} {
  %held = vm.global.load.i64 @held : i64
  %round = vm.const.i64 65536
  %more = vm.add.i64 %held, %round : i64
  vm.global.store.i64 %more, @held : i64
  %most = vm.const.i64 16777216
  %is_full = vm.cmp.lt.i64.s %most, %more : i64
  vm.cond_br %is_full, ^run, ^done
^run:
  vm.call @catch_up() : () -> ()
  vm.br ^done
^done:
  vm.return
}

vm.func private @barrier() attributes {noinline} {
  %commands = vm.global.load.ref @commands : COMMANDS
  %before = vm.const.i32 28  // dispatches, transfers and the retiring of commands
  %after = vm.const.i32 13  // dispatches, transfers and the issuing of commands
  %none = vm.const.i64 0
  vm.call @hal.command_buffer.execution_barrier(%commands, %before, %after, %none) : (COMMANDS, i32, i32, i64) -> ()
  vm.return
}

vm.func private @copy(%source: BUFFER, %from: i64, %target: BUFFER, %to: i64, %size: i64) attributes {noinline} {
  %is_any = vm.cmp.nz.i64 %size : i64
  vm.cond_br %is_any, ^copy, ^done
^copy:
  %commands = vm.global.load.ref @commands : COMMANDS
  %slot = vm.const.i32 0
  %none = vm.const.i64 0
  vm.call @hal.command_buffer.copy_buffer(%commands, %slot, %slot, %source, %from, %target, %to, %size, %none) : (COMMANDS, i32, i32, BUFFER, i64, BUFFER, i64, i64, i64) -> ()
  vm.call @barrier() : () -> ()
  vm.br ^done
^done:
  vm.return
}

// Before the host reads from a buffer.
vm.func private @will_read(%buffer: BUFFER) attributes {noinline} {
  %tape, %at = vm.call @extend_tape() : () -> (LIST, i32)
  %is_kept = vm.cmp.nz.ref %tape : LIST
  vm.cond_br %is_kept, ^keep, ^done
^keep:
  vm.list.set.ref %tape, %at, %buffer : (LIST, i32, BUFFER)
  vm.br ^done
^done:
  vm.return
}

vm.func private @read_integer(%buffer: BUFFER, %at: i64) -> i64 attributes {noinline} {
  %word = vm.const.i32 4
  %step = vm.const.i64 4
  %next = vm.add.i64 %at, %step : i64
  %low = vm.call @hal.buffer.load(%buffer, %at, %word) : (BUFFER, i64, i32) -> i32
  %high = vm.call @hal.buffer.load(%buffer, %next, %word) : (BUFFER, i64, i32) -> i32
  %wide_low = vm.ext.i32.i64.u %low : i32 -> i64
  %wide_high = vm.ext.i32.i64.u %high : i32 -> i64
  %bits = vm.const.i32 32
  %top = vm.shl.i64 %wide_high, %bits : i64
  %both = vm.or.i64 %top, %wide_low : i64
  vm.return %both : i64
}

// A copy of some of the program's data on the device.
vm.func private @uploaded(%data: !vm.buffer, %size: i64) -> BUFFER attributes {noinline} {
  %device = vm.global.load.ref @device : DEVICE
  %any = vm.const.i64 -1
  %zero = vm.const.i64 0
  %read = vm.const.i32 1
  %none = vm.const.i32 0
  %buffer = vm.call @on_device(%size) : (i64) -> BUFFER
  %file = vm.call @hal.ex.file.from_memory(%device, %any, %read, %data, %zero, %size, %none) : (DEVICE, i64, i32, !vm.buffer, i64, i64, i32) -> FILE
  %no_fence = vm.const.ref.zero : FENCE
  %done = vm.call @fence() : () -> FENCE
  vm.call @hal.device.queue.read(%device, %any, %no_fence, %done, %file, %zero, %buffer, %zero, %size, %zero) : (DEVICE, i64, FENCE, FENCE, FILE, i64, BUFFER, i64, i64, i64) -> ()
  vm.call @await(%done) : (FENCE) -> ()
  vm.return %buffer : BUFFER
}

// The data itself if the device can read it where it is, and else a copy.
vm.func private @mapped(%data: !vm.buffer, %size: i64) -> BUFFER attributes {noinline} {
  %allocator = vm.global.load.ref @allocator : ALLOCATOR
  %try = vm.const.i32 1
  %any = vm.const.i64 -1
  %zero = vm.const.i64 0
  %memory = vm.const.i32 DEVICE_MEMORY
  %usage = vm.const.i32 CONSTANT_USAGE
  %buffer = vm.call @hal.allocator.import(%allocator, %try, %any, %memory, %usage, %data, %zero, %size) : (ALLOCATOR, i32, i64, i32, i32, !vm.buffer, i64, i64) -> BUFFER
  %is_mapped = vm.cmp.nz.ref %buffer : BUFFER
  vm.cond_br %is_mapped, ^done, ^copy
^done:
  vm.return %buffer : BUFFER
^copy:
  %copy = vm.call @uploaded(%data, %size) : (!vm.buffer, i64) -> BUFFER
  vm.return %copy : BUFFER
}
