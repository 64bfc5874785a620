// RUN: stridewise-opt %s --place-loop-values=precision=f16 | FileCheck %s
// RUN: stridewise-opt %s --place-loop-values=precision=f16 --fuse-kernels --narrow-precision | FileCheck %s --check-prefix=FUSED

!row = tensor<3xf32, #sw.strides<[1]>>
!dense = tensor<5x3xf32, #sw.strides<[3, 1]>>
!padded = tensor<5x3xf32, #sw.strides<[4, 1]>>

// CHECK-LABEL: @a_running_sum
// CHECK-NEXT: %[[ROWS:.*]] = "sw.contiguous"(%arg0){{.*}} -> !f32_5x3_s
// CHECK-NEXT: %[[FIRST:.*]] = "sw.contiguous"(%arg1)
// CHECK-NEXT: %[[SAME:.*]] = "sw.unary"(%arg1)
// CHECK-NEXT: "sw.row"(%[[ROWS]])
// CHECK-NEXT: %[[STATE:.*]] = "sw.state"(%[[FIRST]])
// CHECK: %[[SUM:.*]] = "sw.binary"({{.*}}, %[[SAME]])
// CHECK-NEXT: %[[NEXT:.*]] = "sw.contiguous"(%[[SUM]])
// CHECK-NEXT: "sw.carry"(%[[STATE]], %[[NEXT]])
// CHECK-NEXT: %[[KEPT:.*]] = "sw.contiguous"(%[[SUM]])
// CHECK-NEXT: "sw.stack"(%[[KEPT]])
// A step is one launch, which repeats nothing that is the same in all.
// FUSED-LABEL: @a_running_sum
// FUSED: %[[STATE:.*]] = "sw.state"
// FUSED-NEXT: %[[STEP:.*]]:2 = call @{{.*}}(%{{.*}}, %[[STATE]], %{{[0-9]+}})
// FUSED-NEXT: "sw.carry"(%[[STATE]], %[[STEP]]#0)
// FUSED-NEXT: "sw.stack"(%[[STEP]]#1)
func.func @a_running_sum(%x: !dense, %first: !row) -> !padded {
  %0 = "sw.row"(%x) {loop = 0} : (!dense) -> !row
  %1 = "sw.state"(%first) {loop = 0, number = 0, steps = 5} : (!row) -> !row
  %2 = "sw.binary"(%0, %1) {kind = "add"} : (!row, !row) -> !row
  %3 = "sw.unary"(%first) {kind = "exp"} : (!row) -> !row
  %4 = "sw.binary"(%2, %3) {kind = "add"} : (!row, !row) -> !row
  %5 = "sw.carry"(%1, %4) : (!row, !row) -> !row
  %6 = "sw.stack"(%4) {loop = 0, steps = 5} : (!row) -> !padded
  return %6 : !padded
}

// CHECK-LABEL: @the_same_in_every_step
// CHECK: %[[REPEATED:.*]] = "sw.broadcast"
// CHECK-NEXT: %[[ROW:.*]] = "sw.row"(%[[REPEATED]])
// CHECK-NEXT: %[[KEPT:.*]] = "sw.contiguous"(%[[ROW]])
// CHECK-NEXT: "sw.stack"(%[[KEPT]])
func.func @the_same_in_every_step(%x: !row) -> !padded {
  %0 = "sw.stack"(%x) {loop = 0, steps = 5} : (!row) -> !padded
  return %0 : !padded
}

!counters = tensor<5xi64, #sw.strides<[1]>>
!counter = tensor<i64, #sw.strides<[]>>

// CHECK-LABEL: @indexed_by_the_step
// CHECK-NOT: "sw.gather"
// CHECK: "sw.row"{{.*}} : (!f32_5x3_s) -> !f32_3
func.func @indexed_by_the_step(%x: !padded) -> !padded {
  %0 = "sw.iota"() {axis = 0} : () -> !counters
  %1 = "sw.row"(%0) {loop = 0} : (!counters) -> !counter
  %2 = "sw.gather"(%x, %1) {axis = 0} : (!padded, !counter) -> !row
  %3 = "sw.unary"(%2) {kind = "exp"} : (!row) -> !row
  %4 = "sw.stack"(%3) {loop = 0, steps = 5} : (!row) -> !padded
  return %4 : !padded
}

!square = tensor<4x4xf32, #sw.strides<[4, 1]>>

// The product gets a narrow state of its own, and the output keeps all its bits.
// FUSED-LABEL: @powers
// FUSED-DAG: "sw.state"{{.*}} : (!f16_4x4) -> !f16_4x4
// FUSED-DAG: %[[LAST:.*]] = "sw.carry"{{.*}} -> !f32_4x4
// FUSED: return %[[LAST]]
func.func @powers(%x: !square) -> !square {
  %0 = "sw.state"(%x) {loop = 0, number = 0, steps = 5} : (!square) -> !square
  %1 = "sw.matmul"(%0, %x) : (!square, !square) -> !square
  %2 = "sw.carry"(%0, %1) : (!square, !square) -> !square
  return %2 : !square
}

// CHECK-LABEL: @a_state_that_nothing_needs
// CHECK-NEXT: return
func.func @a_state_that_nothing_needs(%x: !row) {
  %0 = "sw.state"(%x) {loop = 0, number = 0, steps = 5} : (!row) -> !row
  %1 = "sw.unary"(%0) {kind = "exp"} : (!row) -> !row
  %2 = "sw.carry"(%0, %1) : (!row, !row) -> !row
  return
}
