// What `shortrt devices --test` runs. One module costs one compilation.
util.global private mutable @total = dense<0.0> : tensor<8xf32>

func.func @add(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %sum = arith.addf %a, %b : tensor<?xf32>
  return %sum : tensor<?xf32>
}

func.func @add_into(%into: tensor<?xf32> {iree.abi.output = 0 : index}, %x: tensor<?xf32>) -> tensor<?xf32> {
  %sum = arith.addf %into, %x : tensor<?xf32>
  return %sum : tensor<?xf32>
}

func.func @running_total(%x: tensor<8xf32>) -> tensor<8xf32> {
  %old = util.global.load @total : tensor<8xf32>
  %new = arith.addf %old, %x : tensor<8xf32>
  util.global.store %new, @total : tensor<8xf32>
  return %new : tensor<8xf32>
}

// Long rows are summed by whole subgroups, so this goes wrong if the subgroup size is not the one compiled for.
func.func @row_sums(%x: tensor<8x1024xf32>) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<8x1024xf32>) outs(%zeros : tensor<8xf32>) dimensions = [1]
  return %sums : tensor<8xf32>
}

func.func @softmax(%x: tensor<2x2x5x9xf32>) -> tensor<2x2x5x9xf32> {
  %empty = tensor.empty() : tensor<2x2x5x9xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<2x2x5x9xf32>) outs(%empty : tensor<2x2x5x9xf32>)
      -> tensor<2x2x5x9xf32>
  return %y : tensor<2x2x5x9xf32>
}

func.func @product(%a: tensor<64x128xf32>, %b: tensor<128x96xf32>) -> tensor<64x96xf32> {
  %zeros = arith.constant dense<0.0> : tensor<64x96xf32>
  %c = linalg.matmul ins(%a, %b : tensor<64x128xf32>, tensor<128x96xf32>) outs(%zeros : tensor<64x96xf32>)
      -> tensor<64x96xf32>
  return %c : tensor<64x96xf32>
}
