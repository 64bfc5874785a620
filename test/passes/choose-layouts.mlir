// RUN: stridewise-opt %s --choose-layouts --mlir-print-local-scope | FileCheck %s

!signal = tensor<1x4x8xf32, #sw.strides<[32, 8, 1]>>
!filters = tensor<4x4x3xf32, #sw.strides<[12, 3, 1]>>

// The intermediate values go channels-last, and so few filters go innermost. The result keeps its layout.
// CHECK-LABEL: @convolution
// CHECK: %[[PACKED:.*]] = "sw.contiguous"{{.*}} -> tensor<4x4x3xf32, #sw.strides<[1, 12, 4]>>
// CHECK-NEXT: "sw.conv"(%arg0, %[[PACKED]]) {{.*}} -> tensor<1x4x8xf32, #sw.strides<[32, 1, 4]>>
// CHECK-NEXT: {kind = "abs"} {{.*}} -> tensor<1x4x8xf32, #sw.strides<[32, 1, 4]>>
// CHECK-NEXT: {kind = "exp"} {{.*}} -> tensor<1x4x8xf32, #sw.strides<[32, 8, 1]>>
// CHECK-NEXT: return
func.func @convolution(%x: !signal) -> !signal {
  %w = "sw.weight"() {file = "weights.bin", offset = 0} : () -> !filters
  %0 = "sw.conv"(%x, %w) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                          low = array<i64: 1>, high = array<i64: 1>} : (!signal, !filters) -> !signal
  %1 = "sw.unary"(%0) {kind = "abs"} : (!signal) -> !signal
  %2 = "sw.unary"(%1) {kind = "exp"} : (!signal) -> !signal
  return %2 : !signal
}

!flat = tensor<32xf32, #sw.strides<[1]>>
// CHECK-LABEL: @reshape_that_stops_being_a_view
// CHECK-NEXT: %[[CONV:.*]] = "sw.conv"
// CHECK-NEXT: %[[COPY:.*]] = "sw.contiguous"(%[[CONV]])
// CHECK-NEXT: "sw.reshape"(%[[COPY]])
func.func @reshape_that_stops_being_a_view(%x: !signal, %w: !filters) -> !flat {
  %0 = "sw.conv"(%x, %w) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                          low = array<i64: 1>, high = array<i64: 1>} : (!signal, !filters) -> !signal
  %1 = "sw.reshape"(%0) : (!signal) -> !flat
  %2 = "sw.unary"(%1) {kind = "exp"} : (!flat) -> !flat
  return %2 : !flat
}

!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
// CHECK-LABEL: @constant_factor_gets_k_innermost
// CHECK: %[[PACKED:.*]] = "sw.contiguous"{{.*}} -> tensor<4x4xf32, #sw.strides<[1, 4]>>
// CHECK-NEXT: "sw.matmul"(%arg0, %[[PACKED]])
func.func @constant_factor_gets_k_innermost(%x: !x) -> !x {
  %w = "sw.weight"() {file = "weights.bin", offset = 0} : () -> !x
  %0 = "sw.matmul"(%x, %w) : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @an_input_is_not_copied
// CHECK-NEXT: "sw.matmul"(%arg0, %arg1)
func.func @an_input_is_not_copied(%x: !x, %y: !x) -> !x {
  %0 = "sw.matmul"(%x, %y) : (!x, !x) -> !x
  return %0 : !x
}
