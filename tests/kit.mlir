// The functions that the tests of calls share. One module costs one compilation.
#id = affine_map<(i) -> (i)>

func.func @add(%a: tensor<?xf32> {iree.abi.name = "a"}, %b: tensor<?xf32> {iree.abi.name = "b"}) -> tensor<?xf32> {
  %sum = arith.addf %a, %b : tensor<?xf32>
  return %sum : tensor<?xf32>
}

func.func @add8(%a: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<8xf32> {
  %sum = arith.addf %a, %b : tensor<8xf32>
  return %sum : tensor<8xf32>
}

func.func @sum_and_difference(%a: tensor<?xf32>, %b: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %sum = arith.addf %a, %b : tensor<?xf32>
  %difference = arith.subf %a, %b : tensor<?xf32>
  return %sum, %difference : tensor<?xf32>, tensor<?xf32>
}

func.func @accumulate(%into: tensor<?xf32> {iree.abi.output = 0 : index}, %x: tensor<?xf32>) -> tensor<?xf32> {
  %sum = arith.addf %into, %x : tensor<?xf32>
  return %sum : tensor<?xf32>
}

func.func @swap(%a: tensor<8xf32> {iree.abi.output = 0 : index}, %b: tensor<8xf32> {iree.abi.output = 1 : index})
    -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = arith.negf %a : tensor<8xf32>
  %1 = arith.negf %b : tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}

// x * one ** rounds: a copy that takes as long as is asked of it.
func.func @slow(%x: tensor<?xf32>, %one: f32, %rounds: i32) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  %empty = tensor.empty(%size) : tensor<?xf32>
  %copy = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
      ins(%x : tensor<?xf32>) outs(%empty : tensor<?xf32>) {
  ^bb0(%element: f32, %unused: f32):
    %first = arith.constant 0 : i32
    %step = arith.constant 1 : i32
    %product = scf.for %i = %first to %rounds step %step iter_args(%value = %element) -> f32 : i32 {
      %next = arith.mulf %value, %one : f32
      scf.yield %next : f32
    }
    linalg.yield %product : f32
  } -> tensor<?xf32>
  return %copy : tensor<?xf32>
}

func.func @same(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

func.func @twice(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %negated = arith.negf %x : tensor<8xf32>
  return %negated, %negated : tensor<8xf32>, tensor<8xf32>
}

// IREE does this in the memory of %x, though nothing declares the write.
func.func @patch(%x: tensor<8xf32>, %part: tensor<2xf32>) -> tensor<8xf32> {
  %patched = tensor.insert_slice %part into %x[2] [2] [1] : tensor<2xf32> into tensor<8xf32>
  return %patched : tensor<8xf32>
}

func.func @scale(%x: tensor<8xf32>, %by: f32) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %factor = linalg.fill ins(%by : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %scaled = arith.mulf %x, %factor : tensor<8xf32>
  return %scaled : tensor<8xf32>
}

// The first element of %x, %size times: a way to ask for any amount of memory.
func.func @repeat(%x: tensor<1xf32>, %size: index) -> tensor<?xf32> {
  %empty = tensor.empty(%size) : tensor<?xf32>
  %element = tensor.collapse_shape %x [] : tensor<1xf32> into tensor<f32>
  %repeated = linalg.broadcast ins(%element : tensor<f32>) outs(%empty : tensor<?xf32>) dimensions = [0]
  return %repeated : tensor<?xf32>
}

func.func @double_into(%x: tensor<8xf32>, %out: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<8xf32> {
  %doubled = arith.addf %x, %x : tensor<8xf32>
  return %doubled : tensor<8xf32>
}

func.func @second_line(%memory: !hal.buffer) -> !hal.buffer {
  %c64 = arith.constant 64 : index
  %line = hal.buffer.subspan<%memory : !hal.buffer>[%c64, %c64] : !hal.buffer
  return %line : !hal.buffer
}
