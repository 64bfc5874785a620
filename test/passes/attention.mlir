// RUN: stridewise-opt %s --split-input-file --simplify --fuse-kernels | FileCheck %s

!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!test = tensor<4x4xi1, #sw.strides<[4, 1]>>

// CHECK: func.func private @attention_0
// CHECK-NEXT: "sw.matmul"
// CHECK-NEXT: kind = "add"
// CHECK-NEXT: "sw.softmax"{{.*}}nan_to_zero = true
// CHECK-NEXT: "sw.matmul"
// CHECK-LABEL: func.func @with_a_mask_and_a_guard_against_nan
// CHECK-NEXT: call @attention_0
func.func @with_a_mask_and_a_guard_against_nan(%q: !x, %k: !x, %v: !x, %mask: !x) -> !x {
  %zero = "sw.constant"() {value = dense<0.0> : tensor<4x4xf32>} : () -> !x
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.binary"(%mask, %0) {kind = "add"} : (!x, !x) -> !x
  %2 = "sw.softmax"(%1) {axes = array<i64: 1>} : (!x) -> !x
  %3 = "sw.unary"(%2) {kind = "isnan"} : (!x) -> !test
  %4 = "sw.where"(%3, %zero, %2) : (!test, !x, !x) -> !x
  %5 = "sw.matmul"(%4, %v) : (!x, !x) -> !x
  return %5 : !x
}

// -----
// CHECK-NOT: @attention
!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!turned = tensor<4x4xf32, #sw.strides<[1, 4]>>

func.func @not_a_softmax_over_the_queries(%q: !x, %k: !x, %v: !x) -> !x {
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.softmax"(%0) {axes = array<i64: 0>} : (!x) -> !x
  %2 = "sw.matmul"(%1, %v) : (!x, !x) -> !x
  return %2 : !x
}

func.func @not_transposed_scores(%q: !x, %k: !x, %v: !x) -> !x {
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.transpose"(%0) {permutation = array<i64: 1, 0>} : (!x) -> !turned
  %2 = "sw.softmax"(%1) {axes = array<i64: 1>} : (!turned) -> !x
  %3 = "sw.matmul"(%2, %v) : (!x, !x) -> !x
  return %3 : !x
}

func.func @not_weights_on_the_right(%q: !x, %k: !x, %v: !x) -> !x {
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.softmax"(%0) {axes = array<i64: 1>} : (!x) -> !x
  %2 = "sw.matmul"(%v, %1) : (!x, !x) -> !x
  return %2 : !x
}

func.func @not_scores_that_are_also_returned(%q: !x, %k: !x, %v: !x) -> (!x, !x) {
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.softmax"(%0) {axes = array<i64: 1>} : (!x) -> !x
  %2 = "sw.matmul"(%1, %v) : (!x, !x) -> !x
  return %2, %0 : !x, !x
}

// -----
!x = tensor<2x4x4xf32, #sw.strides<[16, 4, 1]>>
!flat = tensor<8x4xf32, #sw.strides<[4, 1]>>

// CHECK: func.func private @attention_0
// CHECK-LABEL: func.func @with_a_flattened_softmax
// CHECK-NEXT: call @attention_0
// CHECK-NEXT: return
func.func @with_a_flattened_softmax(%q: !x, %k: !x, %v: !x) -> !x {
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  %1 = "sw.reshape"(%0) : (!x) -> !flat
  %2 = "sw.softmax"(%1) {axes = array<i64: 1>} : (!flat) -> !flat
  %3 = "sw.reshape"(%2) : (!flat) -> !x
  %4 = "sw.matmul"(%3, %v) : (!x, !x) -> !x
  return %4 : !x
}
