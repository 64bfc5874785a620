// RUN: stridewise-opt %s --split-input-file --verify-diagnostics

!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<4x2xf32, #sw.strides<[2, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @head_sizes_differ(%x: !x, %y: !y) {
  // expected-error@below {{queries (4, 4), keys (4, 2) and values (4, 4) do not fit}}
  %0 = "sw.attention"(%x, %y, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !y, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<2x4x4xf32, #sw.strides<[16, 4, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @more_heads_of_keys(%x: !x, %y: !y) {
  // expected-error@below {{queries (4, 4), keys (2, 4, 4) and values (4, 4) do not fit}}
  %0 = "sw.attention"(%x, %y, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !y, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<4x4xf16, #sw.strides<[4, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @keys_of_another_type(%x: !x, %y: !y) {
  // expected-error@below {{operand types f32 and f16 differ}}
  %0 = "sw.attention"(%x, %y, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !y, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<4x4xi32, #sw.strides<[4, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @integer_values(%x: !x, %y: !y) {
  // expected-error@below {{attention takes floats, not i32}}
  %0 = "sw.attention"(%x, %x, %y) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !y) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @unknown_precision(%x: !x) {
  // expected-error@below {{precision must be one of f16, bf16, tf32, on f32 operands}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, precision = "f8", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @no_lengths(%x: !x) {
  // expected-error@below {{the key lengths must follow v, as i32}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, key_lengths = true, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<4x1xi32, #sw.strides<[1, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @a_length_for_each_query(%x: !x, %y: !y) {
  // expected-error@below {{shape (4, 1) is not 1 matrices of shape (1, 1)}}
  %0 = "sw.attention"(%x, %x, %x, %y) {score = @score, key_lengths = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>} : (!x, !x, !x, !y) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<1x4xf32, #sw.strides<[4, 1]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @implicit_broadcast(%x: !x, %y: !y) {
  // expected-error@below {{shape (1, 4) is not 1 matrices of shape (4, 4)}}
  %0 = "sw.attention"(%x, %x, %x, %y) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>} : (!x, !x, !x, !y) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @half_a_window(%x: !x) {
  // expected-error@below {{a window is two sizes, or -1 for none}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, window = array<i64: 3>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @too_far(%x: !x) {
  // expected-error@below {{i32 positions cannot reach 4294967296}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, causal = true, first_position = -4294967296, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @nested_symbol(%x: !x) {
  // expected-error@below {{attribute "score" cannot be @a::@b}}
  %0 = "sw.attention"(%x, %x, %x) {score = @a::@b, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func @no_function(%x: !x) {
  // expected-error@below {{there is no function @score}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func @score(%s: !s) -> !s { return %s : !s }
func.func @public_function(%x: !x) {
  // expected-error@below {{@score is not a private function with a body}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @operand_with_no_argument(%x: !x) {
  // expected-error@below {{@score must take an element of the product, and one of each of its operands}}
  %0 = "sw.attention"(%x, %x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>} : (!x, !x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s {
  %0 = "sw.softmax"(%s) {axes = array<i64>} : (!s) -> !s
  return %0 : !s
}
func.func @not_pointwise(%x: !x) {
  // expected-error@below {{a score function cannot hold sw.softmax}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !x) -> !x { return %s : !x }
func.func @whole_matrices(%x: !x) {
  // expected-error@below {{a score function works on single elements, of rank 0}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> (!s, !s) { return %s, %s : !s, !s }
func.func @two_scores(%x: !x) {
  // expected-error@below {{a score function gives a float, and perhaps a bool that says whether the key is seen}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
!y = tensor<i1, #sw.strides<[]>>
func.func private @score(%s: !s) -> (!s, !y) {
  %0 = "sw.unary"(%s) {kind = "isinf"} : (!s) -> !y
  return %s, %0 : !s, !y
}
func.func @seen_by_score(%x: !x) {
  // expected-error@below {{whether a key is seen cannot depend on its score}}
  %0 = "sw.attention"(%x, %x, %x) {score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
// expected-error@below {{a function must have a name}}
func.func private @""(%s: !s) -> !s { return %s : !s }

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @no_ranges(%x: !x) {
  // expected-error@below {{three key ranges must come last, as i32}}
  %0 = "sw.attention"(%x, %x, %x) {ranged_masks = array<i64: 0>, score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @no_pieces(%x: !x) {
  // expected-error@below {{keys cannot be in 0 pieces}}
  %0 = "sw.attention"(%x, %x, %x) {pieces = 0, score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}

// -----
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!s = tensor<f32, #sw.strides<[]>>
func.func private @score(%s: !s) -> !s { return %s : !s }
func.func @merged_twice(%x: !x) {
  // expected-error@below {{pieces have no log_sum_exp}}
  %0 = "sw.attention"(%x, %x, %x) {log_sum_exp = true, pieces = 2, score = @score, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (!x, !x, !x) -> !x
  return
}
