// RUN: stridewise-opt %s --update-caches | FileCheck %s
// RUN: stridewise-opt %s --update-caches --simplify --fuse-kernels --plan-memory | FileCheck %s --check-prefix=FUSED

!buffer = tensor<2x8x4xf32, #sw.strides<[32, 4, 1]>>
!past = tensor<2x3x4xf32, #sw.strides<[32, 4, 1]>>
!row = tensor<2x1x4xf32, #sw.strides<[4, 4, 1]>>
!all = tensor<2x4x4xf32, #sw.strides<[16, 4, 1]>>

// CHECK-LABEL: @appended
// CHECK:       %[[NEW:.*]] = "sw.update"(%arg0, %{{.*}}) {axis = 1 : i64, position = 3 : i64}
// CHECK:       "sw.slice"(%[[NEW]])
// CHECK-NOT:   sw.concat
// CHECK:       return %[[NEW]]
// FUSED-LABEL: func.func @appended
// FUSED-NEXT:  %[[ROWS:.*]] = call @{{.*}}(%arg1) {sw.offsets = ["returned"]}
// FUSED-NEXT:  %[[NEW:.*]] = "sw.update"(%arg0, %[[ROWS]])
// FUSED-NEXT:  call @{{.*}}(%[[NEW]])
// FUSED-NEXT:  {{^ *}}return
func.func @appended(%buffer: !buffer, %x: !row) -> (!all, !all) {
  %past = "sw.slice"(%buffer) {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!buffer) -> !past
  %row = "sw.unary"(%x) {kind = "exp"} : (!row) -> !row
  %all = "sw.concat"(%past, %row) {axis = 1} : (!past, !row) -> !all
  %y = "sw.unary"(%all) {kind = "negative"} : (!all) -> !all
  return %all, %y : !all, !all
}

// The row that would be overwritten is still needed.
// CHECK-LABEL: @read_whole
// CHECK-NOT:   sw.update
func.func @read_whole(%buffer: !buffer, %row: !row) -> (!all, !buffer) {
  %past = "sw.slice"(%buffer) {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!buffer) -> !past
  %all = "sw.concat"(%past, %row) {axis = 1} : (!past, !row) -> !all
  %y = "sw.unary"(%buffer) {kind = "negative"} : (!buffer) -> !buffer
  return %all, %y : !all, !buffer
}
