// RUN: stridewise-opt %s --split-input-file --verify-diagnostics

!s = tensor<f32, #sw.strides<[]>>
func.func @row_of_a_scalar(%x: !s) {
  // expected-error@below {{a tensor of rank 0 has no rows}}
  %0 = "sw.row"(%x) {loop = 0} : (!s) -> !s
  return
}

// -----
!x = tensor<4xi4, #sw.strides<[1]>>
func.func @packed_rows(%x: !x) {
  // expected-error@below {{a loop cannot take rows of i4}}
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> tensor<i4, #sw.strides<[]>>
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @negative_number(%x: !s) {
  // expected-error@below {{a loop's number cannot be -1}}
  %0 = "sw.state"(%x) {loop = -1, number = 0, steps = 2} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @negative_steps(%x: !s) {
  // expected-error@below {{a loop cannot have -2 steps}}
  %0 = "sw.state"(%x) {loop = 0, number = 0, steps = -2} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @unaligned_stack(%x: !s) {
  // expected-error@below {{the result must be tensor<2xf32, #sw.strides<[4]>>}}
  %0 = "sw.stack"(%x) {loop = 0, steps = 2} : (!s) -> tensor<2xf32, #sw.strides<[1]>>
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @no_carry(%x: !s) {
  // expected-error@below {{a state must be the first operand of one carry, not of 0}}
  %0 = "sw.state"(%x) {loop = 0, number = 0, steps = 2} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @no_state(%x: !s) {
  // expected-error@below {{a carry's first operand must be a state}}
  %0 = "sw.carry"(%x, %x) : (!s, !s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
func.func @one_number_twice(%x: !s) {
  // expected-error@below {{loop 0 has several states 1}}
  %0 = "sw.state"(%x) {loop = 0, number = 1, steps = 2} : (!s) -> !s
  %1 = "sw.state"(%x) {loop = 0, number = 1, steps = 2} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @two_lengths(%x: !x) {
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  // expected-error@below {{loop 0 cannot have both 4 and 2 steps}}
  %1 = "sw.stack"(%0) {loop = 0, steps = 2} : (!s) -> tensor<2xf32, #sw.strides<[4]>>
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[1]>>
func.func @steps_of_two_loops(%x: !x) {
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  %1 = "sw.row"(%x) {loop = 1} : (!x) -> !s
  // expected-error@below {{a loop reads only what is computed before it, and only it reads its steps}}
  %2 = "sw.binary"(%0, %1) {kind = "add"} : (!s, !s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[4]>>
func.func @its_own_result(%x: !s) {
  %0 = "sw.stack"(%x) {loop = 0, steps = 4} : (!s) -> !x
  // expected-error@below {{a loop reads only what is computed before it}}
  %1 = "sw.row"(%0) {loop = 0} : (!x) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[1]>>
// expected-error@below {{a value of one step cannot be an output; stack it or carry it}}
func.func @returned_step(%x: !x) -> !s {
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  return %0 : !s
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[1]>>
func.func private @kernel(%x: !x) {
  // expected-error@below {{a kernel cannot hold a loop}}
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[1]>>
func.func private @step(%a: !s) -> !s { return %a : !s }
func.func @unaligned_rows(%x: !x) attributes {sw.arena_bytes = 256} {
  // expected-error@below {{with a memory plan, a loop's operands must need no copy}}
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  %1 = call @step(%0) {sw.offsets = [0]} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[4]>>
func.func private @step(%a: !s) -> !s { return %a : !s }
func.func @out_of_order(%x: !x, %y: !s) attributes {sw.arena_bytes = 256} {
  %0 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  %1 = call @step(%0) {sw.offsets = [0]} : (!s) -> !s
  // expected-error@below {{with a memory plan, each loop's calls must be consecutive}}
  %2 = call @step(%y) {sw.offsets = [0]} : (!s) -> !s
  return
}

// -----
!s = tensor<f32, #sw.strides<[]>>
!x = tensor<4xf32, #sw.strides<[4]>>
func.func private @step(%a: !s) -> !s { return %a : !s }
func.func private @both(%a: !s, %b: !s) -> !s { return %a : !s }
func.func @needed_by_the_next_step(%x: !x, %y: !s) attributes {sw.arena_bytes = 512} {
  %0 = call @step(%y) {sw.offsets = [0]} : (!s) -> !s
  %1 = "sw.row"(%x) {loop = 0} : (!x) -> !s
  %2 = call @both(%0, %1) {sw.offsets = [256]} : (!s, !s) -> !s
  // expected-error@below {{overlap bytes 0 to 256, which hold a result of launch 0 that is still live}}
  %3 = call @step(%2) {sw.offsets = [0]} : (!s) -> !s
  return
}
