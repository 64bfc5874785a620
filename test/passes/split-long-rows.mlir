// RUN: stridewise-opt %s --split-long-rows | FileCheck %s

!long = tensor<1x1000003xf32, #sw.strides<[1000003, 1]>>
!one = tensor<1x1xf32, #sw.strides<[1, 1]>>

// CHECK-LABEL: @one_long_row_takes_two_steps
// CHECK: "sw.pad"
// CHECK: "sw.reshape"{{.*}} -> !f32_[[PIECES:[0-9]+]]x{{[0-9]+}}
// CHECK: "sw.reduce"{{.*}} -> !f32_[[PIECES]]x1
// CHECK: "sw.reduce"{{.*}} -> !f32_1x1
func.func @one_long_row_takes_two_steps(%x: !long) -> !one {
  %0 = "sw.reduce"(%x) {kind = "sum", axes = array<i64: 1>} : (!long) -> !one
  return %0 : !one
}

!many = tensor<4096x65536xf32, #sw.strides<[65536, 1]>>
!each = tensor<4096x1xf32, #sw.strides<[1, 1]>>

// CHECK-LABEL: @many_rows_fill_the_chip_as_they_are
// CHECK-NEXT: "sw.reduce"
// CHECK-NEXT: return
func.func @many_rows_fill_the_chip_as_they_are(%x: !many) -> !each {
  %0 = "sw.reduce"(%x) {kind = "sum", axes = array<i64: 1>} : (!many) -> !each
  return %0 : !each
}
