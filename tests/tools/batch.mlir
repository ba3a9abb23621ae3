// One module for the tests of batch runs, since every compilation costs a second.

func.func @twice(%x: tensor<?x3xf32> {iree.abi.name = "x"}) -> (tensor<?x3xf32> {iree.abi.name = "y"}) {
  %y = arith.addf %x, %x : tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}

func.func @fixed(%a: tensor<4x3xf32> {iree.abi.name = "a"}, %b: tensor<4x3xf32> {iree.abi.name = "b"})
    -> (tensor<4x3xf32> {iree.abi.name = "difference"}, tensor<4x3xi1> {iree.abi.name = "less"}) {
  %difference = arith.subf %a, %b : tensor<4x3xf32>
  %less = arith.cmpf olt, %a, %b : tensor<4x3xf32>
  return %difference, %less : tensor<4x3xf32>, tensor<4x3xi1>
}

func.func @ragged(%a: tensor<?x?xf32> {iree.abi.name = "a"}, %b: tensor<?x?xf32> {iree.abi.name = "b"})
    -> tensor<?x?xf32> {
  %sum = arith.addf %a, %b : tensor<?x?xf32>
  return %sum : tensor<?x?xf32>
}

func.func @scale(%x: tensor<4x3xf32> {iree.abi.name = "x"}, %by: f32 {iree.abi.name = "by"}) -> tensor<4x3xf32> {
  %empty = tensor.empty() : tensor<4x3xf32>
  %factor = linalg.fill ins(%by : f32) outs(%empty : tensor<4x3xf32>) -> tensor<4x3xf32>
  %y = arith.mulf %x, %factor : tensor<4x3xf32>
  return %y : tensor<4x3xf32>
}

// The last bits of this differ between a CPU and a GPU.
func.func @rounding(%x: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %y = math.exp %x : tensor<4x3xf32>
  return %y : tensor<4x3xf32>
}

// Fails if the batch's last row starts with a number that is not positive.
func.func @picky(%x: tensor<4x3xf32> {iree.abi.name = "x"}) -> (tensor<4x3xf32> {iree.abi.name = "y"}) {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %zero = arith.constant 0.0 : f32
  %last = tensor.extract %x[%c3, %c0] : tensor<4x3xf32>
  %positive = arith.cmpf ogt, %last, %zero : f32
  cf.assert %positive, "not positive"
  %y = arith.addf %x, %x : tensor<4x3xf32>
  return %y : tensor<4x3xf32>
}

// As many columns as the batch's first element says.
func.func @cut(%x: tensor<4x3xi32>) -> tensor<4x?xi32> {
  %c0 = arith.constant 0 : index
  %first = tensor.extract %x[%c0, %c0] : tensor<4x3xi32>
  %width = arith.index_cast %first : i32 to index
  %y = tensor.extract_slice %x[0, 0] [4, %width] [1, 1] : tensor<4x3xi32> to tensor<4x?xi32>
  return %y : tensor<4x?xi32>
}

func.func @flat(%x: tensor<?x3xf32>) -> tensor<?xf32> {
  %y = tensor.collapse_shape %x [[0, 1]] : tensor<?x3xf32> into tensor<?xf32>
  return %y : tensor<?xf32>
}

func.func @corner(%x: tensor<4x3xf32>) -> tensor<f32> {
  %y = tensor.extract_slice %x[0, 0] [1, 1] [1, 1] : tensor<4x3xf32> to tensor<f32>
  return %y : tensor<f32>
}

func.func @same(%x: !hal.buffer_view) -> !hal.buffer_view { return %x : !hal.buffer_view }

func.func @eighths(%x: tensor<?x4xf8E4M3FN>) -> tensor<?x4xf8E4M3FN> { return %x : tensor<?x4xf8E4M3FN> }

func.func @hostile(%x: tensor<4x3xf32>) -> (
    tensor<4x3xf32> {iree.abi.name = "../escaped"}, tensor<4x3xf32> {iree.abi.name = "/layer/out:0"},
    tensor<4x3xf32> {iree.abi.name = "y"}, tensor<4x3xf32> {iree.abi.name = "Y"}) {
  %2 = arith.addf %x, %x : tensor<4x3xf32>
  %3 = arith.addf %2, %x : tensor<4x3xf32>
  %4 = arith.addf %2, %2 : tensor<4x3xf32>
  return %x, %2, %3, %4 : tensor<4x3xf32>, tensor<4x3xf32>, tensor<4x3xf32>, tensor<4x3xf32>
}
