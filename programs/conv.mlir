// A 5x5 filter over each channel of one 128x128 RGB tile, which comes with a halo of 2 on every side.
// As in neural networks, the weights are not flipped.
func.func @conv(%tile: tensor<132x132x3xf32> {iree.abi.name = "tile"},
                %weights: tensor<5x5xf32> {iree.abi.name = "weights"}) -> tensor<128x128x3xf32> {
  // Each row is taken as one axis, in which the next pixel is 3 further on: an innermost axis of 3 vectorises badly.
  %rows = tensor.collapse_shape %tile [[0], [1, 2]] : tensor<132x132x3xf32> into tensor<132x396xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<128x384xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<128x384xf32>) -> tensor<128x384xf32>
  %filtered = linalg.generic {
      indexing_maps = [affine_map<(y, x, i, j) -> (y + i, x + 3 * j)>,
                       affine_map<(y, x, i, j) -> (i, j)>,
                       affine_map<(y, x, i, j) -> (y, x)>],
      iterator_types = ["parallel", "parallel", "reduction", "reduction"]}
      ins(%rows, %weights : tensor<132x396xf32>, tensor<5x5xf32>) outs(%zeros : tensor<128x384xf32>) {
  ^bb0(%pixel: f32, %weight: f32, %sum: f32):
    %product = arith.mulf %pixel, %weight : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<128x384xf32>
  %result = tensor.expand_shape %filtered [[0], [1, 2]] output_shape [128, 128, 3]
      : tensor<128x384xf32> into tensor<128x128x3xf32>
  return %result : tensor<128x128x3xf32>
}
