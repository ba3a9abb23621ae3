// The smallest useful program: the benchmark measures the cost of a call with it.
func.func @add(
    %a: tensor<8xf32> {iree.abi.name = "a"},
    %b: tensor<8xf32> {iree.abi.name = "b"}) -> tensor<8xf32> {
  %sum = arith.addf %a, %b : tensor<8xf32>
  return %sum : tensor<8xf32>
}
