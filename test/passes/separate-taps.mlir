// RUN: stridewise-opt %s --separate-taps | FileCheck %s
// RUN: stridewise-opt %s --separate-taps=precision=f16 | FileCheck %s --check-prefix=NARROW

!one = tensor<f32, #sw.strides<[]>>
!signal = tensor<1x64x40000xf32, #sw.strides<[2560000, 40000, 1]>>
!weight = tensor<8x64x2xf32, #sw.strides<[0, 0, 0]>>
!result = tensor<1x8x40000xf32, #sw.strides<[320000, 40000, 1]>>

// CHECK-LABEL: @two_taps_of_eight_filters
// CHECK-NOT: "sw.conv"
// CHECK: "sw.matmul"{{.*}} -> !f32_1x16x40000
// CHECK-COUNT-2: "sw.pad"
// CHECK: "sw.binary"{{.*}}"add"
// NARROW: "sw.conv"
func.func @two_taps_of_eight_filters(%x: !signal) -> !result {
  %0 = "sw.constant"() {value = dense<0.5> : tensor<f32>} : () -> !one
  %1 = "sw.broadcast"(%0) : (!one) -> !weight
  %2 = "sw.conv"(%x, %1) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                          low = array<i64: 1>, high = array<i64: 0>} : (!signal, !weight) -> !result
  return %2 : !result
}
