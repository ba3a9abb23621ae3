// What a host program for a GPU has beside `support.mlir`: a call can be recorded without being run, and then be queued
// any number of times.

vm.import private @hal.fence.join(%flags: i64, %fences: FENCE ...) -> FENCE

vm.global.ref private mutable @replayed : FENCE  // the end of the last replay

// The next call only records. That device makes its command buffer, which goes on the tape, and that is its status.
vm.export @PREPARE
vm.func @PREPARE(%tape: LIST, %recorder: DEVICE, %status: BUFFER) {
  vm.global.store.ref %tape, @next_tape : LIST
  vm.global.store.ref %recorder, @next_recorder : DEVICE
  vm.global.store.ref %status, @status : BUFFER
  vm.return
}

// The bytes that the newest command buffer keeps alive: in buffers of its own, and in the arena.
vm.export @FOOTPRINT
vm.func @FOOTPRINT() -> (i64, i64) {
  %held = vm.global.load.i64 @held : i64
  %arena = vm.global.load.i64 @arena_size : i64
  vm.return %held, %arena : i64, i64
}

vm.func private @execute(%commands: COMMANDS, %wait: FENCE, %signal: FENCE) attributes {noinline} {
  %device = vm.global.load.ref @device : DEVICE
  %any = vm.const.i64 -1
  %none = vm.const.i64 0
  vm.call @hal.device.queue.execute(%device, %any, %wait, %signal, %commands, %none) : (DEVICE, i64, FENCE, FENCE, COMMANDS, i64) -> ()
  vm.return
}

// Queue recorded commands between the copies into their buffers and those out of them, the status among those.
// Replays share those buffers, so each follows the last. It does so by a fence that no thread waits for, which CUDA needs.
vm.export @QUEUE_REPLAY
vm.func @QUEUE_REPLAY(%copy_in: COMMANDS, %commands: COMMANDS, %copy_out: COMMANDS, %status: BUFFER, %wait: FENCE, %signal: FENCE) {
  vm.global.store.ref %status, @status : BUFFER
  %none = vm.const.i64 0
  %last = vm.global.load.ref @replayed : FENCE
  %has_last = vm.cmp.nz.ref %last : FENCE
  vm.cond_br %has_last, ^ask, ^queue(%wait : FENCE)
^ask:
  %state = vm.call @hal.fence.query(%last) : (FENCE) -> i32
  %deferred = vm.const.i32 17
  %is_running = vm.cmp.eq.i32 %state, %deferred : i32
  vm.cond_br %is_running, ^follow, ^queue(%wait : FENCE)
^follow:
  %both = vm.call.variadic @hal.fence.join(%none, [%wait, %last]) : (i64, FENCE ...) -> FENCE
  vm.br ^queue(%both : FENCE)
^queue(%start: FENCE):
  %filled = vm.call @fence() : () -> FENCE
  %computed = vm.call @fence() : () -> FENCE
  %emptied = vm.call @fence() : () -> FENCE
  %end = vm.call.variadic @hal.fence.join(%none, [%emptied, %signal]) : (i64, FENCE ...) -> FENCE
  vm.call @execute(%copy_in, %start, %filled) : (COMMANDS, FENCE, FENCE) -> ()
  vm.call @execute(%commands, %filled, %computed) : (COMMANDS, FENCE, FENCE) -> ()
  vm.call @execute(%copy_out, %computed, %end) : (COMMANDS, FENCE, FENCE) -> ()
  vm.global.store.ref %emptied, @replayed : FENCE
  vm.return
}
