// One thread an element. Offsets count elements and fit 31 bits; a negative stride works by wrapping around.
// The table holds its own length and the number of elements, then three words for each axis, from the innermost out:
// size, source stride, target stride.
%threads = arith.constant $threads : index
%limit = arith.constant $limit : index
%table = stream.binding.subspan %table_binding[%c0] : !stream.binding -> memref<?xi32>{%limit}
%source = stream.binding.subspan %source_binding[%c0] : !stream.binding -> memref<?x$element>{%limit}
%target = stream.binding.subspan %target_binding[%c0] : !stream.binding -> memref<?x$element>{%limit}
%end_word = memref.load %table[%c0] : memref<?xi32>
%count_word = memref.load %table[%c1] : memref<?xi32>
%end = arith.index_castui %end_word : i32 to index
%count = arith.index_castui %count_word : i32 to index
%thread = gpu.thread_id x
%group_start = arith.muli %group, %threads : index
%first = arith.addi %group_start, %thread : index
%step = arith.muli %groups, %threads : index
scf.for %i = %first to %count step %step {
  %linear = arith.index_castui %i : index to i32
  %at:3 = scf.for %axis = %c2 to %end step %c3
      iter_args(%rest = %linear, %read = %from, %write = %to) -> (i32, i32, i32) {
    %word1 = arith.addi %axis, %c1 : index
    %word2 = arith.addi %axis, %c2 : index
    %size = memref.load %table[%axis] : memref<?xi32>
    %source_stride = memref.load %table[%word1] : memref<?xi32>
    %target_stride = memref.load %table[%word2] : memref<?xi32>
    // Multiplying and shifting instead needs two more words an axis, and measures a fifth slower on lavapipe.
    %quotient = arith.divui %rest, %size : i32
    %whole = arith.muli %quotient, %size : i32
    %coord = arith.subi %rest, %whole : i32
    %source_step = arith.muli %coord, %source_stride : i32
    %target_step = arith.muli %coord, %target_stride : i32
    %next_read = arith.addi %read, %source_step : i32
    %next_write = arith.addi %write, %target_step : i32
    scf.yield %quotient, %next_read, %next_write : i32, i32, i32
  }
  %read = arith.index_castui %at#1 : i32 to index
  %write = arith.index_castui %at#2 : i32 to index
  // Where a target has no 8- or 16-bit stores, IREE makes this two atomics, which leave the neighbours alone too.
  %value = memref.load %source[%read] : memref<?x$element>
  memref.store %value, %target[%write] : memref<?x$element>
}
