func.func @square(%x: tensor<2xi32> {iree.abi.name = "x"}) -> (tensor<2xi32> {iree.abi.name = "y"}) {
  %y = arith.muli %x, %x : tensor<2xi32>
  return %y : tensor<2xi32>
}
