// One kernel and the function that launches it. `table` describes the walk; `from` and `to` are where it starts.
stream.executable private @${name}_kernel {
  stream.executable.export public @${name}_groups workgroups(%groups: index) -> (index, index, index) {
    %c1 = arith.constant 1 : index
    stream.return %groups, %c1, %c1 : index, index, index
  }
  builtin.module {
    func.func @${name}_groups(%table_binding: !stream.binding, %source_binding: !stream.binding,
                              %target_binding: !stream.binding, %from: $int, %to: $int)
        attributes {translation_info = #iree_codegen.translation_info<$translation>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %c3 = arith.constant 3 : index
      %group = stream.dispatch.workgroup.id[0] : index
      %groups = stream.dispatch.workgroup.count[0] : index
$body
      return
    }
  }
}

func.func @$name(%table: tensor<?x$int>, %source: tensor<?xi8>, %target: tensor<?xi8>,
                 %groups: index, %from: $int, %to: $int) -> tensor<?xi8> {
  %c0 = arith.constant 0 : index
  %table_size = tensor.dim %table, %c0 : tensor<?x$int>
  %source_size = tensor.dim %source, %c0 : tensor<?xi8>
  %target_size = tensor.dim %target, %c0 : tensor<?xi8>
  // The result is tied to `target`, so the kernel writes in place and the bytes that it skips are never touched.
  %written = flow.dispatch @${name}_kernel::@${name}_groups[%groups](%table, %source, %target, %from, %to)
      : (tensor<?x$int>{%table_size}, tensor<?xi8>{%source_size}, tensor<?xi8>{%target_size}, $int, $int)
      -> %target{%target_size}
  return %written : tensor<?xi8>
}
