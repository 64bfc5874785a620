// RUN: stridewise-opt %s --split-input-file --verify-diagnostics

!s = tensor<f32, #sw.strides<[]>>
!first = tensor<1x1x2xf32, #sw.strides<[2, 2, 1]>>
!all = tensor<4x1x1x2xf32, #sw.strides<[2, 2, 2, 1]>>
!weight = tensor<2x3xf32, #sw.strides<[3, 1]>>
func.func private @cell(%sum: !s, %state: !s) -> !s { return %sum : !s }
func.func @part_of_a_gate(%first: !first, %weight: !weight) {
  // expected-error@below {{shape (2, 3) is not (2,) by gates of 2}}
  %0 = "sw.recurrence"(%first, %weight) {cell = @cell, steps = 3, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!first, !weight) -> !all
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!first = tensor<1x1x2xf32, #sw.strides<[2, 2, 1]>>
!all = tensor<4x1x1x2xf32, #sw.strides<[2, 2, 2, 1]>>
!weight = tensor<2x4xf32, #sw.strides<[4, 1]>>
func.func private @cell(%sum: !s, %state: !s) -> !s { return %sum : !s }
func.func @a_gate_is_not_taken(%first: !first, %weight: !weight) {
  // expected-error@below {{@cell must take each gate's sum}}
  %0 = "sw.recurrence"(%first, %weight) {cell = @cell, steps = 3, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!first, !weight) -> !all
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!h = tensor<f16, #sw.strides<[]>>
!first = tensor<1x1x2xf32, #sw.strides<[2, 2, 1]>>
!all = tensor<4x1x1x2xf32, #sw.strides<[2, 2, 2, 1]>>
!weight = tensor<2x2xf32, #sw.strides<[2, 1]>>
func.func private @cell(%sum: !s, %state: !s) -> !s {
  %0 = "sw.cast"(%sum) : (!s) -> !h
  %1 = "sw.cast"(%0) : (!h) -> !s
  return %1 : !s
}
func.func @a_narrow_cell(%first: !first, %weight: !weight) {
  // expected-error@below {{a cell cannot compute in 16 bits}}
  %0 = "sw.recurrence"(%first, %weight) {cell = @cell, steps = 3, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0>} : (!first, !weight) -> !all
  return
}
