// RUN: stridewise-opt %s --fuse-kernels --hoist-slices --plan-memory | FileCheck %s

!all = tensor<5x4xf32, #sw.strides<[4, 1]>>
!row = tensor<1x4xf32, #sw.strides<[4, 1]>>
!w = tensor<4x4xf32, #sw.strides<[4, 1]>>

// The kernels are given their rows, and no longer the whole.
// CHECK-NOT: sw.slice
// CHECK-LABEL: func.func @steps
// CHECK: %[[ROW:.*]] = "sw.slice"(%arg0) {starts = array<i64: 4, 0>
// CHECK-NEXT: call @matmul{{.*}}(%{{.*}}, %arg1, %[[ROW]])
func.func @steps(%x: !all, %w: !w) -> !row {
  %x0 = "sw.slice"(%x) {starts = array<i64: 0, 0>, steps = array<i64: 1, 1>} : (!all) -> !row
  %x1 = "sw.slice"(%x) {starts = array<i64: 1, 0>, steps = array<i64: 1, 1>} : (!all) -> !row
  %x2 = "sw.slice"(%x) {starts = array<i64: 2, 0>, steps = array<i64: 1, 1>} : (!all) -> !row
  %x3 = "sw.slice"(%x) {starts = array<i64: 3, 0>, steps = array<i64: 1, 1>} : (!all) -> !row
  %x4 = "sw.slice"(%x) {starts = array<i64: 4, 0>, steps = array<i64: 1, 1>} : (!all) -> !row
  %m1 = "sw.matmul"(%x0, %w) : (!row, !w) -> !row
  %h1 = "sw.binary"(%m1, %x1) {kind = "add"} : (!row, !row) -> !row
  %m2 = "sw.matmul"(%h1, %w) : (!row, !w) -> !row
  %h2 = "sw.binary"(%m2, %x2) {kind = "add"} : (!row, !row) -> !row
  %m3 = "sw.matmul"(%h2, %w) : (!row, !w) -> !row
  %h3 = "sw.binary"(%m3, %x3) {kind = "add"} : (!row, !row) -> !row
  %m4 = "sw.matmul"(%h3, %w) : (!row, !w) -> !row
  %h4 = "sw.binary"(%m4, %x4) {kind = "add"} : (!row, !row) -> !row
  return %h4 : !row
}
