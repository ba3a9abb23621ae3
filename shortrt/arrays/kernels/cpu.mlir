// Two axes, rows and columns, are cut into tiles that fit the cache, and each workgroup takes its share of the tiles.
// Offsets count bytes, so nothing needs to be aligned. The table holds the fields loaded first, then three words for
// each remaining axis, from the innermost out: size, source stride, target stride.
%block_rows = arith.constant $block_rows : index
%block_columns = arith.constant $block_columns : index
%limit = arith.constant $limit : index
%table = stream.binding.subspan %table_binding[%c0] : !stream.binding -> memref<?xi64>{%limit}
%source = stream.binding.subspan %source_binding[%c0] : !stream.binding -> memref<?xi8>{%limit}
%target = stream.binding.subspan %target_binding[%c0] : !stream.binding -> memref<?xi8>{%limit}
$fields
%from_index = arith.index_cast %from : i64 to index
%to_index = arith.index_cast %to : i64 to index
%row_tiles = arith.ceildivui %rows, %tile_rows : index
%column_tiles = arith.ceildivui %columns, %tile_columns : index
%last_row = arith.subi %rows, %block_rows : index
%last_column = arith.subi %columns, %block_columns : index
%share = arith.ceildivui %tiles, %groups : index
%first_tile = arith.muli %group, %share : index
%share_end = arith.addi %first_tile, %share : index
%end_tile = arith.minui %share_end, %tiles : index
scf.for %tile = %first_tile to %end_tile step %c1 {
  %column_tile = arith.remui %tile, %column_tiles : index
  %band = arith.divui %tile, %column_tiles : index
  %row_tile = arith.remui %band, %row_tiles : index
  %plane = arith.divui %band, %row_tiles : index
  %at:3 = scf.for %axis = %axes to %end step %c3
      iter_args(%rest = %plane, %read = %from_index, %write = %to_index) -> (index, index, index) {
    %words = vector.load %table[%axis] : memref<?xi64>, vector<3xi64>
    %values = arith.index_cast %words : vector<3xi64> to vector<3xindex>
    %size, %source_stride, %target_stride = vector.to_elements %values : vector<3xindex>
    %quotient = arith.divui %rest, %size : index
    %coord = arith.remui %rest, %size : index
    %source_step = arith.muli %coord, %source_stride : index
    %target_step = arith.muli %coord, %target_stride : index
    %next_read = arith.addi %read, %source_step : index
    %next_write = arith.addi %write, %target_step : index
    scf.yield %quotient, %next_read, %next_write : index, index, index
  }
  %top = arith.muli %row_tile, %tile_rows : index
  %left = arith.muli %column_tile, %tile_columns : index
  %full_bottom = arith.addi %top, %tile_rows : index
  %full_right = arith.addi %left, %tile_columns : index
  %bottom = arith.minui %full_bottom, %rows : index
  %right = arith.minui %full_right, %columns : index
  scf.for %r = %top to %bottom step %block_rows {
    // A block that would cross the edge is moved back inside, and writes some of the same values again.
    %row = arith.minui %r, %$row_bound : index
    %source_down = arith.muli %row, %source_row : index
    %target_down = arith.muli %row, %target_row : index
    %source_line = arith.addi %at#1, %source_down : index
    %target_line = arith.addi %at#2, %target_down : index
    scf.for %c = %left to %right step %block_columns {
      %column = arith.minui %c, %$column_bound : index
      %source_across = arith.muli %column, %source_column : index
      %target_across = arith.muli %column, %target_column : index
      %read0 = arith.addi %source_line, %source_across : index
      %write0 = arith.addi %target_line, %target_across : index
$move
    }
  }
}
