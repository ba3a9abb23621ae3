// Writes one row of a cache in place. `iree.abi.output = 0` declares that result 0 is the memory of `cache`.
func.func @update(
    %cache: tensor<?x4xf32> {iree.abi.name = "cache", iree.abi.output = 0 : index},
    %row: tensor<4xf32> {iree.abi.name = "row"},
    %position: index {iree.abi.name = "position"}) -> tensor<?x4xf32> {
  %zero = arith.constant 0 : index
  %rows = tensor.dim %cache, %zero : tensor<?x4xf32>
  %inside = arith.cmpi ult, %position, %rows : index
  cf.assert %inside, "position is outside the cache"
  %updated = tensor.insert_slice %row into %cache[%position, 0] [1, 4] [1, 1] : tensor<4xf32> into tensor<?x4xf32>
  return %updated : tensor<?x4xf32>
}
