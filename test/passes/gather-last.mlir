// RUN: stridewise-opt %s --gather-last | FileCheck %s

!queries = tensor<40x2x16xf32, #sw.strides<[32, 16, 1]>>
!table = tensor<5x16xf32, #sw.strides<[16, 1]>>
!large = tensor<5000x16xf32, #sw.strides<[16, 1]>>
!indices = tensor<40x40xi64, #sw.strides<[40, 1]>>
!rows = tensor<40x40x16xf32, #sw.strides<[640, 16, 1]>>
!turned = tensor<40x16x40xf32, #sw.strides<[640, 1, 16]>>
!scores = tensor<40x2x40xf32, #sw.strides<[80, 40, 1]>>

// CHECK-LABEL: @the_table_is_multiplied
// CHECK-NOT: "sw.gather"
// CHECK: "sw.matmul"{{.*}} -> !f32_40x2x8
// CHECK: "sw.gather"{{.*}} -> !f32_2x40x40
func.func @the_table_is_multiplied(%q: !queries, %table: !table, %at: !indices) -> !scores {
  %0 = "sw.gather"(%table, %at) {axis = 0} : (!table, !indices) -> !rows
  %1 = "sw.transpose"(%0) {permutation = array<i64: 0, 2, 1>} : (!rows) -> !turned
  %2 = "sw.matmul"(%q, %1) : (!queries, !turned) -> !scores
  return %2 : !scores
}

// CHECK-LABEL: @a_large_table_is_not
// CHECK: "sw.gather"{{.*}} -> !f32_40x40x16
// CHECK: "sw.matmul"{{.*}} -> !f32_40x2x40
func.func @a_large_table_is_not(%q: !queries, %table: !large, %at: !indices) -> !scores {
  %0 = "sw.gather"(%table, %at) {axis = 0} : (!large, !indices) -> !rows
  %1 = "sw.transpose"(%0) {permutation = array<i64: 0, 2, 1>} : (!rows) -> !turned
  %2 = "sw.matmul"(%q, %1) : (!queries, !turned) -> !scores
  return %2 : !scores
}
