// Every op parses, verifies and prints as text that parses again.
// RUN: stridewise-opt %s | stridewise-opt --mlir-print-local-scope | FileCheck %s

!scalar = tensor<f32, #sw.strides<[]>>
!x = tensor<2x4xf32, #sw.strides<[4, 1]>>
!transposed = tensor<4x2xf32, #sw.strides<[1, 4]>>

// CHECK-LABEL: @views
func.func @views(%x: !x) {
  // CHECK: "sw.transpose"{{.*}} -> tensor<4x2xf32, #sw.strides<[1, 4]>>
  %0 = "sw.transpose"(%x) {permutation = array<i64: 1, 0>} : (!x) -> !transposed
  // CHECK: "sw.broadcast"{{.*}} -> tensor<3x2x4xf32, #sw.strides<[0, 4, 1]>>
  %1 = "sw.broadcast"(%x) : (!x) -> tensor<3x2x4xf32, #sw.strides<[0, 4, 1]>>
  // CHECK: "sw.slice"{{.*}} -> tensor<2x2xf32, #sw.strides<[4, -2]>>
  %2 = "sw.slice"(%x) {starts = array<i64: 0, 3>, steps = array<i64: 1, -2>} : (!x) -> tensor<2x2xf32, #sw.strides<[4, -2]>>
  // The stride of an axis of size 1 means nothing, so any is accepted.
  // CHECK: "sw.reshape"{{.*}} -> tensor<1x8xf32, #sw.strides<[77, 1]>>
  %3 = "sw.reshape"(%x) : (!x) -> tensor<1x8xf32, #sw.strides<[77, 1]>>
  return
}

!mask = tensor<2x4xi1, #sw.strides<[4, 1]>>
!indices = tensor<4xi64, #sw.strides<[1]>>

// CHECK-LABEL: @maps
func.func @maps(%x: !x) {
  // CHECK: "sw.constant"() {value = dense<0.000000e+00> : tensor<f32>}
  %zero = "sw.constant"() {value = dense<0.0> : tensor<f32>} : () -> !scalar
  // CHECK: "sw.weight"() {file = "weights.bin", offset = 64 : i64}
  %w = "sw.weight"() {file = "weights.bin", offset = 64} : () -> !x
  // A computed result has whatever layout it declares, gaps included.
  // CHECK: "sw.unary"{{.*}} -> tensor<2x4xf32, #sw.strides<[1, 3]>>
  %0 = "sw.unary"(%x) {kind = "exp"} : (!x) -> tensor<2x4xf32, #sw.strides<[1, 3]>>
  // CHECK: "sw.binary"{{.*}} -> tensor<2x4xi1,
  %less = "sw.binary"(%x, %w) {kind = "less"} : (!x, !x) -> !mask
  // CHECK: "sw.where"
  %1 = "sw.where"(%less, %x, %w) : (!mask, !x, !x) -> !x
  // CHECK: "sw.cast"{{.*}} {saturate = true}
  %2 = "sw.cast"(%x) {saturate = true} : (!x) -> tensor<2x4xbf16, #sw.strides<[4, 1]>>
  // CHECK: "sw.contiguous"
  %3 = "sw.contiguous"(%x) : (!x) -> tensor<2x4xf32, #sw.strides<[1, 2]>>
  // CHECK: "sw.iota"
  %iota = "sw.iota"() {axis = 0} : () -> !indices
  // CHECK: "sw.gather"
  %4 = "sw.gather"(%x, %iota) {axis = 1} : (!x, !indices) -> !x
  // CHECK: "sw.pad"
  %5 = "sw.pad"(%x, %zero) {low = array<i64: 1, 0>, high = array<i64: 0, 2>} : (!x, !scalar) -> tensor<3x6xf32, #sw.strides<[6, 1]>>
  // CHECK: "sw.concat"
  %6 = "sw.concat"(%x, %w) {axis = 0} : (!x, !x) -> tensor<4x4xf32, #sw.strides<[4, 1]>>
  return
}

!signal = tensor<1x2x8xf32, #sw.strides<[16, 8, 1]>>
!filters = tensor<2x2x3xf32, #sw.strides<[6, 3, 1]>>

// CHECK-LABEL: @anchors
func.func @anchors(%x: !x, %t: !transposed, %signal: !signal, %filters: !filters) {
  // CHECK: "sw.reduce"
  %0 = "sw.reduce"(%x) {axes = array<i64: 1>, kind = "max"} : (!x) -> tensor<2x1xf32, #sw.strides<[1, 1]>>
  // CHECK: "sw.layernorm"
  %1 = "sw.layernorm"(%x) {axes = array<i64: 1>, epsilon = 1.0e-5, centered = true} : (!x) -> !x
  // CHECK: "sw.softmax"
  %2 = "sw.softmax"(%x) {axes = array<i64: 0, 1>} : (!x) -> !x
  // CHECK: "sw.scan"
  %3 = "sw.scan"(%x) {axis = 1, kind = "sum"} : (!x) -> !x
  // CHECK: "sw.matmul"{{.*}} {precision = "tf32"}
  %4 = "sw.matmul"(%x, %t) {precision = "tf32"} : (!x, !transposed) -> tensor<2x2xf32, #sw.strides<[2, 1]>>
  // CHECK: "sw.conv"
  %5 = "sw.conv"(%signal, %filters) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                                     low = array<i64: 1>, high = array<i64: 1>} : (!signal, !filters) -> !signal
  // CHECK: "sw.pool"
  %6 = "sw.pool"(%signal) {kind = "max", window = array<i64: 3>, strides = array<i64: 1>, dilations = array<i64: 1>,
                           low = array<i64: 1>, high = array<i64: 1>} : (!signal) -> !signal
  return
}

!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x8xi32, #sw.strides<[8, 8, 1]>>
!bounds = tensor<1x8xi32, #sw.strides<[8, 1]>>
!rows = tensor<1x8x2xf32, #sw.strides<[16, 2, 1]>>

// CHECK-LABEL: @by_index
func.func @by_index(%keys: !keys, %order: !order, %bounds: !bounds, %rows: !rows) {
  // CHECK: "sw.sort"
  %0 = "sw.sort"(%keys, %order) {count = 8, descending = true, merge = false} : (!keys, !order) -> !order
  // CHECK: "sw.search"
  %1 = "sw.search"(%bounds) {count = 8} : (!bounds) -> !bounds
  // CHECK: "sw.segment_reduce"
  %2 = "sw.segment_reduce"(%rows, %1, %bounds) {kind = "max"} : (!rows, !bounds, !bounds) -> !rows
  return
}

!row = tensor<4xf32, #sw.strides<[1]>>

// CHECK-LABEL: @loop
func.func @loop(%x: !x, %zeros: !row) -> (!row, !x) {
  // CHECK: "sw.row"
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !row
  // CHECK: "sw.state"
  %1 = "sw.state"(%zeros) {loop = 0, number = 0, steps = 2} : (!row) -> !row
  %2 = "sw.binary"(%0, %1) {kind = "add"} : (!row, !row) -> !row
  // CHECK: "sw.carry"
  %3 = "sw.carry"(%1, %2) : (!row, !row) -> !row
  // CHECK: "sw.stack"
  %4 = "sw.stack"(%2) {loop = 0, steps = 2} : (!row) -> !x
  return %3, %4 : !row, !x
}
