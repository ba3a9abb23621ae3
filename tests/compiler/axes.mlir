// Functions whose dynamic axes must agree, and some whose axes only seem to.
!V = tensor<?xf32>
!M = tensor<?x?xf32>

func.func @add(%x: !V, %y: !V, %unrelated: !V) -> (!V, !V) {
  %sum = arith.addf %x, %y : !V
  %other = arith.negf %unrelated : !V
  return %sum, %other : !V, !V
}

func.func @product(%a: !M, %b: !M, %w: tensor<8x3xf32>) -> tensor<?x3xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %c0 : !M
  %columns = tensor.dim %b, %c1 : !M
  %empty = tensor.empty(%rows, %columns) : !M
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !M) -> !M
  %ab = linalg.matmul ins(%a, %b : !M, !M) outs(%zeros : !M) -> !M
  %narrow = tensor.empty(%rows) : tensor<?x3xf32>
  %start = linalg.fill ins(%zero : f32) outs(%narrow : tensor<?x3xf32>) -> tensor<?x3xf32>
  %abw = linalg.matmul ins(%ab, %w : !M, tensor<8x3xf32>) outs(%start : tensor<?x3xf32>) -> tensor<?x3xf32>
  return %abw : tensor<?x3xf32>
}

func.func @stack(%top: !M, %bottom: !M) -> !M {
  %both = tensor.concat dim(0) %top, %bottom : (!M, !M) -> !M
  return %both : !M
}

func.func private @sum(%x: !V, %y: !V) -> !V attributes {inlining_policy = #util.inline.never} {
  %sum = arith.addf %x, %y : !V
  return %sum : !V
}

func.func @two_sums(%a: !V, %b: !V, %c: !V, %d: !V) -> (!V, !V) {
  %ab = call @sum(%a, %b) : (!V, !V) -> !V
  %cd = call @sum(%c, %d) : (!V, !V) -> !V
  return %ab, %cd : !V, !V
}

func.func @add_if(%x: !V, %y: !V, %wanted: i1) -> !V {
  %r = scf.if %wanted -> !V {
    %sum = arith.addf %x, %y : !V
    scf.yield %sum : !V
  } else {
    %negative = arith.negf %x : !V
    scf.yield %negative : !V
  }
  return %r : !V
}

func.func @add_prefix(%long: !V, %short: !V) -> !V {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %short, %c0 : !V
  %prefix = tensor.extract_slice %long[0] [%n] [1] : !V to !V
  %sum = arith.addf %prefix, %short : !V
  return %sum : !V
}

func.func @put(%rows: tensor<4x2xf32>, %row: tensor<2xf32>, %position: i32) -> tensor<4x2xf32> {
  %at = arith.index_cast %position : i32 to index
  %r = tensor.insert_slice %row into %rows[%at, 0] [1, 2] [1, 1] : tensor<2xf32> into tensor<4x2xf32>
  return %r : tensor<4x2xf32>
}

func.func @add_table(%x: !V) -> !V {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %table = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %n = tensor.dim %x, %c0 : !V
  %clamped = arith.minsi %n, %c4 : index
  %prefix = tensor.extract_slice %table[0] [%clamped] [1] : tensor<4xf32> to !V
  %sum = arith.addf %prefix, %x : !V
  return %sum : !V
}

func.func @move(%x: tensor<8xf32>, %from: index, %to: index) -> tensor<8xf32> {
  %c2 = arith.constant 2 : index
  %pair = flow.tensor.slice %x[%from for %c2] : tensor<8xf32> -> tensor<2xf32>
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %r = flow.tensor.update %pair, %zeros[%to] : tensor<2xf32> -> %zeros as tensor<8xf32>
  return %r : tensor<8xf32>
}
