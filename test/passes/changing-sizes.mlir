// RUN: stridewise-opt %s --split-input-file --record-requirements --preserve-output-layout --eliminate-contiguous --fuse-layernorm | FileCheck %s --implicit-check-not='"sw.contiguous"'

// Merging batch and length is a view, so the copy before it goes. The norm takes the add before it.
// CHECK: !f32_n_m_8 = tensor<?x?x8xf32, {dims = {m = "1..512,usual=32", n = "1..64,usual=8"}, sizes = ["n", "m", 8], strides = ["8*m", 8, 1]}>
// CHECK-LABEL: func.func private @layernorm_0
// CHECK: "sw.binary"(%arg0, %arg1) {kind = "add"}
// CHECK-NEXT: "sw.reshape"
// CHECK-NEXT: "sw.layernorm"
// CHECK-LABEL: @merges_changing_axes
// CHECK-NEXT: call @layernorm_0(%arg0, %arg1)
// CHECK-NEXT: return
!x = tensor<?x?x8xf32, {dims = {n = "1..64", m = "1..512"}, sizes = ["n", "m", 8], strides = ["8*m", 8, 1]}>
!rows = tensor<?x8xf32, {dims = {n = "1..64", m = "1..512"}, sizes = ["n*m", 8], strides = [8, 1]}>
func.func @merges_changing_axes(%x: !x, %residual: !x) -> !rows {
  %sum = "sw.binary"(%x, %residual) {kind = "add"} : (!x, !x) -> !x
  %copy = "sw.contiguous"(%sum) : (!x) -> !x
  %rows = "sw.reshape"(%copy) : (!x) -> !rows
  %y = "sw.layernorm"(%rows) {axes = array<i64: 1>, epsilon = 1.0e-5, centered = true} : (!rows) -> !rows
  return %y : !rows
}

// -----

// CHECK: ![[WIDE:.*_b]] = tensor<?x4x4xf32, {{.*}} strides = [4, 0, 1]}>
// CHECK-LABEL: @keeps_a_broadcast_output
// CHECK-NEXT: "sw.broadcast"(%arg0)
// CHECK-NEXT: return {{.*}} : ![[WIDE]]
!x = tensor<?x1x4xf32, {dims = {n = "1..64"}, sizes = ["n", 1, 4], strides = [4, 4, 1]}>
!wide = tensor<?x4x4xf32, {dims = {n = "1..64"}, sizes = ["n", 4, 4], strides = [4, 0, 1]}>
func.func @keeps_a_broadcast_output(%x: !x) -> !wide {
  %y = "sw.broadcast"(%x) : (!x) -> !wide
  return %y : !wide
}

// -----

// CHECK: ![[STORED:.*_t]] = tensor<?x?xf32, {{.*}} sizes = ["n", "m"], strides = [1, "n"]}>
// CHECK-LABEL: @stores_in_the_copied_layout
// CHECK-NEXT: "sw.unary"(%arg0) {{.*}} -> ![[STORED]]
!x = tensor<?x?xf32, {dims = {n = "1..64", m = "0..9"}, sizes = ["n", "m"], strides = ["m", 1]}>
!turned = tensor<?x?xf32, {dims = {n = "1..64", m = "0..9"}, sizes = ["m", "n"], strides = [1, "m"]}>
!dense = tensor<?x?xf32, {dims = {n = "1..64", m = "0..9"}, sizes = ["m", "n"], strides = ["n", 1]}>
func.func @stores_in_the_copied_layout(%x: !x) -> !dense {
  %exp = "sw.unary"(%x) {kind = "exp"} : (!x) -> !x
  %turned = "sw.transpose"(%exp) {permutation = array<i64: 1, 0>} : (!x) -> !turned
  %y = "sw.contiguous"(%turned) : (!turned) -> !dense
  return %y : !dense
}

// -----

// The reshape would be a view where n is 1, but not for every n.
// CHECK-LABEL: @keeps_a_copy_that_some_sizes_need
// CHECK-NEXT: "sw.contiguous"(%arg0) {remark = "with strides (1, n), the reshape that follows would not be a view"}
!x = tensor<?x4xf32, {dims = {n = "1..64,usual=1"}, sizes = ["n", 4], strides = [1, "n"]}>
!dense = tensor<?x4xf32, {dims = {n = "1..64,usual=1"}, sizes = ["n", 4], strides = [4, 1]}>
!flat = tensor<?xf32, {dims = {n = "1..64,usual=1"}, sizes = ["4*n"], strides = [1]}>
func.func @keeps_a_copy_that_some_sizes_need(%x: !x) -> !flat {
  %copy = "sw.contiguous"(%x) : (!x) -> !dense
  %flat = "sw.reshape"(%copy) : (!dense) -> !flat
  %y = "sw.unary"(%flat) {kind = "exp"} : (!flat) -> !flat
  return %y : !flat
}
