// State that lasts between calls. Each instance of the program has its own.
util.global private mutable @count = dense<0> : tensor<i32>

// Adds `by` to the count and returns the new count.
func.func @step(%by: i32 {iree.abi.name = "by"}) -> tensor<i32> {
  %old = util.global.load @count : tensor<i32>
  %amount = tensor.from_elements %by : tensor<i32>
  %new = arith.addi %old, %amount : tensor<i32>
  util.global.store %new, @count : tensor<i32>
  return %new : tensor<i32>
}

func.func @reset() {
  %zero = arith.constant dense<0> : tensor<i32>
  util.global.store %zero, @count : tensor<i32>
  return
}
