// A two-layer perceptron, relu(x @ w1 + b1) @ w2 + b2, for any batch size.
// Its weights are parameters in the scope "model", so they are given when it is loaded.
util.global private @w1 = #flow.parameter.named<"model"::"w1"> : tensor<16x32xf32>
util.global private @b1 = #flow.parameter.named<"model"::"b1"> : tensor<32xf32>
util.global private @w2 = #flow.parameter.named<"model"::"w2"> : tensor<32x4xf32>
util.global private @b2 = #flow.parameter.named<"model"::"b2"> : tensor<4xf32>

func.func @predict(%x: tensor<?x16xf32> {iree.abi.name = "x"}) -> (tensor<?x4xf32> {iree.abi.name = "y"}) {
  %w1 = util.global.load @w1 : tensor<16x32xf32>
  %b1 = util.global.load @b1 : tensor<32xf32>
  %w2 = util.global.load @w2 : tensor<32x4xf32>
  %b2 = util.global.load @b2 : tensor<4xf32>
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %batch = tensor.dim %x, %c0 : tensor<?x16xf32>

  %hidden_shape = tensor.empty(%batch) : tensor<?x32xf32>
  %bias1 = linalg.broadcast ins(%b1 : tensor<32xf32>) outs(%hidden_shape : tensor<?x32xf32>) dimensions = [0]
  %hidden = linalg.matmul ins(%x, %w1 : tensor<?x16xf32>, tensor<16x32xf32>)
                          outs(%bias1 : tensor<?x32xf32>) -> tensor<?x32xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%hidden_shape : tensor<?x32xf32>) -> tensor<?x32xf32>
  %active = arith.maximumf %hidden, %zeros : tensor<?x32xf32>

  %y_shape = tensor.empty(%batch) : tensor<?x4xf32>
  %bias2 = linalg.broadcast ins(%b2 : tensor<4xf32>) outs(%y_shape : tensor<?x4xf32>) dimensions = [0]
  %y = linalg.matmul ins(%active, %w2 : tensor<?x32xf32>, tensor<32x4xf32>)
                     outs(%bias2 : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
