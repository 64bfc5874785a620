// RUN: stridewise-opt %s --crop-last | FileCheck %s

!whole = tensor<1x2x8xf32, #sw.strides<[16, 8, 1]>>
!trimmed = tensor<1x2x7xf32, #sw.strides<[16, 8, 1]>>
!dense = tensor<1x2x7xf32, #sw.strides<[14, 7, 1]>>
!weight = tensor<2x2x3xf32, #sw.strides<[6, 3, 1]>>

// CHECK-LABEL: @an_activation_comes_before_the_slice
// CHECK: "sw.conv"
// CHECK-NEXT: "sw.unary"{{.*}} -> !f32_1x2x8
// CHECK-NEXT: "sw.slice"
func.func @an_activation_comes_before_the_slice(%x: !whole, %weight: !weight) -> !dense {
  %0 = "sw.conv"(%x, %weight) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                               low = array<i64: 1>, high = array<i64: 1>} : (!whole, !weight) -> !whole
  %1 = "sw.slice"(%0) {starts = array<i64: 0, 0, 1>, steps = array<i64: 1, 1, 1>} : (!whole) -> !trimmed
  %2 = "sw.unary"(%1) {kind = "tanh"} : (!trimmed) -> !dense
  return %2 : !dense
}
