// RUN: stridewise-opt %s --fold-upsampling | FileCheck %s

!small = tensor<1x2x4xf32, #sw.strides<[8, 4, 1]>>
!large = tensor<1x2x8xf32, #sw.strides<[16, 8, 1]>>
!weight = tensor<2x2x3xf32, #sw.strides<[6, 3, 1]>>
!indices = tensor<8xi64, #sw.strides<[1]>>

// CHECK-LABEL: @three_taps_become_two_for_each_phase
// CHECK-NOT: "sw.gather"
// CHECK: "sw.conv"{{.*}} : (!f32_1x2x4, !f32_4x2x2) -> !f32_1x4x5
// CHECK: "sw.slice"
func.func @three_taps_become_two_for_each_phase(%x: !small) -> !large {
  %weight = "sw.constant"() {value = dense<1.0> : tensor<2x2x3xf32>} : () -> !weight
  %twice = "sw.constant"() {value = dense<[0, 0, 1, 1, 2, 2, 3, 3]> : tensor<8xi64>} : () -> !indices
  %0 = "sw.gather"(%x, %twice) {axis = 2} : (!small, !indices) -> !large
  %1 = "sw.conv"(%0, %weight) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                               low = array<i64: 1>, high = array<i64: 1>} : (!large, !weight) -> !large
  return %1 : !large
}
