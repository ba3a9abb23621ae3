// Ways in which a program's state could outlast a call or leak into its results.
!T = tensor<4xf32>

util.global private mutable @total = dense<0.0> : !T

util.func public @keep(%x: !T) {
  util.global.store %x, @total : !T
  util.return
}

util.func public @add(%x: !T) -> !T {
  %old = util.global.load @total : !T
  %new = arith.addf %old, %x : !T
  util.global.store %new, @total : !T
  util.return %new : !T
}

util.func public @add_often(%x: !T, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %old = util.global.load @total : !T
    %new = arith.addf %old, %x : !T
    util.global.store %new, @total : !T
  }
  util.return
}

util.func public @mark() {
  %seven = arith.constant dense<7.0> : tensor<1xf32>
  %old = util.global.load @total : !T
  %new = tensor.insert_slice %seven into %old[1] [1] [1] : tensor<1xf32> into !T
  util.global.store %new, @total : !T
  util.return
}

util.func public @get() -> !T {
  %total = util.global.load @total : !T
  util.return %total : !T
}

util.func public @plus(%x: !T) -> !T {
  %total = util.global.load @total : !T
  %sum = arith.addf %total, %x : !T
  util.return %sum : !T
}
