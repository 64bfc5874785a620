// RUN: stridewise-opt %s --split-input-file --verify-diagnostics

!x = tensor<2x4xf32, #sw.strides<[4, 1]>>
func.func @descending_axes(%x: !x) {
  // expected-error@below {{[1, 0] are not ascending axes of a tensor of rank 2}}
  %0 = "sw.softmax"(%x) {axes = array<i64: 1, 0>} : (!x) -> !x
  return
}

// -----
!x = tensor<4xi32, #sw.strides<[1]>>
func.func @layernorm_of_integers(%x: !x) {
  // expected-error@below {{layernorm takes floats, not i32}}
  %0 = "sw.layernorm"(%x) {axes = array<i64: 0>, epsilon = 1.0e-5, centered = true} : (!x) -> !x
  return
}

// -----
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @unknown_combiner(%x: !x) {
  // expected-error@below {{"mean" is not one of sum, prod, max, min}}
  %0 = "sw.scan"(%x) {axis = 0, kind = "mean"} : (!x) -> !x
  return
}

// -----
!x = tensor<2x4xf32, #sw.strides<[4, 1]>>
func.func @inner_sizes_differ(%x: !x) {
  // expected-error@below {{cannot multiply matrices of shapes (2, 4) and (2, 4)}}
  %0 = "sw.matmul"(%x, %x) : (!x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf16, #sw.strides<[4, 1]>>
func.func @precision_on_narrow_operands(%x: !x) {
  // expected-error@below {{precision must be one of f16, bf16, tf32, on f32 operands}}
  %0 = "sw.matmul"(%x, %x) {precision = "bf16"} : (!x, !x) -> !x
  return
}

// -----
!x = tensor<1x3x8xf32, #sw.strides<[24, 8, 1]>>
!w = tensor<3x2x1xf32, #sw.strides<[2, 1, 1]>>
func.func @channels_differ(%x: !x, %w: !w) {
  // expected-error@below {{a weight of shape (3, 2, 1) in 1 groups does not fit input (1, 3, 8)}}
  %0 = "sw.conv"(%x, %w) {groups = 1, strides = array<i64: 1>, dilations = array<i64: 1>,
                          low = array<i64: 0>, high = array<i64: 0>} : (!x, !w) -> !x
  return
}

// -----
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @window_of_higher_rank(%x: !x) {
  // expected-error@below {{a window of shape (1, 1) has more axes than input (4,)}}
  %0 = "sw.pool"(%x) {kind = "max", window = array<i64: 1, 1>, strides = array<i64: 1>,
                      dilations = array<i64: 1>, low = array<i64: 0>, high = array<i64: 0>} : (!x) -> !x
  return
}

// -----
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @window_that_stands_still(%x: !x) {
  // expected-error@below {{window sizes and steps must be positive}}
  %0 = "sw.pool"(%x) {kind = "max", window = array<i64: 1>, strides = array<i64: 0>,
                      dilations = array<i64: 1>, low = array<i64: 0>, high = array<i64: 0>} : (!x) -> !x
  return
}

// -----
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @window_larger_than_the_input(%x: !x) {
  // expected-error@below {{a window of shape (5,) does not fit in (4,)}}
  %0 = "sw.pool"(%x) {kind = "max", window = array<i64: 5>, strides = array<i64: 1>,
                      dilations = array<i64: 1>, low = array<i64: 0>, high = array<i64: 0>} : (!x) -> !x
  return
}

// -----
!x = tensor<4x4xui8, #sw.strides<[4, 1]>>
func.func @only_signed_bytes_are_summed_in_i32(%x: !x) {
  // expected-error@below {{the result must have the shape and element type of tensor<4x4xui8}}
  %0 = "sw.matmul"(%x, %x) : (!x, !x) -> tensor<4x4xi32, #sw.strides<[4, 1]>>
  return
}
