// One function for each way in which an argument can be used, or a result made.
!T = tensor<4xf32>
!D = tensor<?xf32>

util.func public @add(%x: !T, %y: !T) -> !T {
  %sum = arith.addf %x, %y : !T
  util.return %sum : !T
}

util.func public @dynamic(%x: !D) -> (!D, !D, !D) {
  %a = arith.addf %x, %x : !D
  %b = arith.mulf %x, %x : !D
  %c = arith.subf %a, %b : !D
  util.return %a, %b, %c : !D, !D, !D
}

util.func public @insert(%x: tensor<8xf32>, %y: !T) -> tensor<8xf32> {
  %r = tensor.insert_slice %y into %x[2] [4] [1] : !T into tensor<8xf32>
  util.return %r : tensor<8xf32>
}

util.func private @insert_apart(%x: tensor<8xf32>, %y: !T) -> tensor<8xf32>
    attributes {inlining_policy = #util.inline.never} {
  %r = tensor.insert_slice %y into %x[2] [4] [1] : !T into tensor<8xf32>
  util.return %r : tensor<8xf32>
}

util.func public @insert_in_call(%x: tensor<8xf32>, %y: !T) -> tensor<8xf32> {
  %r = util.call @insert_apart(%x, %y) : (tensor<8xf32>, !T) -> tensor<8xf32>
  util.return %r : tensor<8xf32>
}

util.func public @insert_in_loop(%x: tensor<8xf32>, %y: !T, %n: index) -> tensor<8xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> tensor<8xf32> {
    %next = tensor.insert_slice %y into %t[%i] [4] [1] : !T into tensor<8xf32>
    scf.yield %next : tensor<8xf32>
  }
  util.return %r : tensor<8xf32>
}

util.func public @accumulate(%x: tensor<2x2xf32>, %y: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %r = linalg.matmul ins(%y, %y : tensor<2x2xf32>, tensor<2x2xf32>) outs(%x : tensor<2x2xf32>) -> tensor<2x2xf32>
  util.return %r : tensor<2x2xf32>
}

util.func public @square_often(%x: !T, %n: index) -> !T {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> !T {
    %next = arith.mulf %t, %t : !T
    scf.yield %next : !T
  }
  util.return %r : !T
}

util.func public @choose(%x: !T, %y: !T, %first: i1) -> !T {
  %r = scf.if %first -> !T {
    scf.yield %x : !T
  } else {
    %twice = arith.addf %y, %y : !T
    scf.yield %twice : !T
  }
  util.return %r : !T
}

util.func public @choose_and_add(%x: !D, %y: !D, %first: i1) -> !D {
  %chosen = scf.if %first -> !D {
    scf.yield %x : !D
  } else {
    %twice = arith.addf %x, %x : !D
    scf.yield %twice : !D
  }
  %r = arith.addf %chosen, %y : !D
  util.return %r : !D
}

util.func public @same(%x: !D) -> (!D, !D) {
  util.return %x, %x : !D, !D
}

util.func public @reshaped(%x: !T) -> (tensor<2x2xf32>, !T, tensor<2x2xf32>) {
  %flat = arith.addf %x, %x : !T
  %a = flow.tensor.reshape %x : !T -> tensor<2x2xf32>
  %b = flow.tensor.reshape %flat : !T -> tensor<2x2xf32>
  util.return %a, %flat, %b : tensor<2x2xf32>, !T, tensor<2x2xf32>
}

util.func public @constant() -> !T {
  %c = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : !T
  util.return %c : !T
}

util.func public @into_buffer(%x: !T, %out: !hal.buffer {iree.abi.output = 0 : index}) -> !T {
  %r = arith.addf %x, %x : !T
  util.return %r : !T
}

util.func public @in_place(%x: !T {iree.abi.output = 0 : index}, %y: !T) -> !T {
  %r = arith.addf %x, %y : !T
  util.return %r : !T
}

util.func public @tied(%x: !T, %y: !T) -> %x {
  %r = arith.addf %x, %y : !T
  util.return %r : !T
}

util.func public @raw_read(%x: !hal.buffer_view) -> !T {
  %t = hal.tensor.import %x : !hal.buffer_view -> !T
  %r = arith.addf %t, %t : !T
  util.return %r : !T
}

util.func public @raw_write(%x: !T, %out: !hal.buffer_view) -> !hal.buffer_view {
  %twice = arith.addf %x, %x : !T
  %placed = hal.tensor.alias %twice : !T to %out : !hal.buffer_view
  %view = hal.tensor.export %placed : !T -> !hal.buffer_view
  util.return %view : !hal.buffer_view
}

util.func public @with_scalar(%x: !T, %n: i32) -> (!T, i32) {
  %r = arith.addf %x, %x : !T
  %m = arith.addi %n, %n : i32
  util.return %r, %m : !T, i32
}

util.func public @large(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<64x64xf32>
  %r = linalg.matmul ins(%x, %x : tensor<64x64xf32>, tensor<64x64xf32>) outs(%zero : tensor<64x64xf32>) -> tensor<64x64xf32>
  util.return %r : tensor<64x64xf32>
}
