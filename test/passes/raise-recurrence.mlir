// RUN: stridewise-opt %s --raise-recurrence | FileCheck %s

!state = tensor<1x4xf32, #sw.strides<[4, 1]>>
!steps = tensor<5x1x4xf32, #sw.strides<[4, 4, 1]>>
!weight = tensor<4x4xf32, #sw.strides<[4, 1]>>

// CHECK-LABEL: func.func private @cell_0
// CHECK-NEXT: %[[SUM:.*]] = "sw.binary"(%arg0, %arg2) {kind = "add"}
// CHECK-NEXT: "sw.unary"(%[[SUM]]) {kind = "tanh"}
// CHECK-LABEL: @a_pointwise_cell
// CHECK-NOT: "sw.state"
// CHECK: "sw.recurrence"(%{{.*}}, %arg2, %arg0) {cell = @cell_0{{.*}} -> !f32_6x1x1x4
// CHECK-NOT: "sw.stack"
// CHECK: return
func.func @a_pointwise_cell(%x: !steps, %first: !state, %weight: !weight) -> !steps {
  %0 = "sw.row"(%x) {loop = 0} : (!steps) -> !state
  %1 = "sw.state"(%first) {loop = 0, number = 0, steps = 5} : (!state) -> !state
  %2 = "sw.matmul"(%1, %weight) : (!state, !weight) -> !state
  %3 = "sw.binary"(%2, %0) {kind = "add"} : (!state, !state) -> !state
  %4 = "sw.unary"(%3) {kind = "tanh"} : (!state) -> !state
  %5 = "sw.carry"(%1, %4) : (!state, !state) -> !state
  %6 = "sw.stack"(%4) {loop = 0, steps = 5} : (!state) -> !steps
  return %6 : !steps
}

// CHECK-LABEL: @a_cell_that_mixes_its_units
// CHECK-NOT: "sw.recurrence"
// CHECK: "sw.carry"
func.func @a_cell_that_mixes_its_units(%first: !state, %weight: !weight) -> !state {
  %0 = "sw.state"(%first) {loop = 0, number = 0, steps = 5} : (!state) -> !state
  %1 = "sw.matmul"(%0, %weight) : (!state, !weight) -> !state
  %2 = "sw.softmax"(%1) {axes = array<i64: 1>} : (!state) -> !state
  %3 = "sw.carry"(%0, %2) : (!state, !state) -> !state
  return %3 : !state
}
