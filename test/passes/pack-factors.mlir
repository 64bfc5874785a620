// RUN: stridewise-opt %s --pack-factors | FileCheck %s

!odd = tensor<1024x1001xf16, #sw.strides<[1001, 1]>>
!odd_t = tensor<1001x1024xf16, #sw.strides<[1, 1001]>>
!even = tensor<1024x1024xf16, #sw.strides<[1024, 1]>>
!row = tensor<1x1001xf16, #sw.strides<[1001, 1]>>
!result_row = tensor<1x1024xf16, #sw.strides<[1024, 1]>>
!bytes = tensor<1024x1024xi8, #sw.strides<[1024, 1]>>
!sums = tensor<1024x1024xi32, #sw.strides<[1024, 1]>>

// CHECK-LABEL: @an_odd_sum_is_padded_on_both_sides
// CHECK: %[[A:.*]] = "sw.pad"(%arg0, {{.*}}high = array<i64: 0, 7>
// CHECK: %[[B:.*]] = "sw.pad"(%arg1, {{.*}}high = array<i64: 7, 0>
// CHECK: "sw.matmul"(%[[A]], %[[B]])
// CHECK-NEXT: return
func.func @an_odd_sum_is_padded_on_both_sides(%a: !odd, %b: !odd_t) -> !even {
  %0 = "sw.matmul"(%a, %b) : (!odd, !odd_t) -> !even
  return %0 : !even
}

// CHECK-LABEL: @odd_columns_are_padded_and_then_left_out
// CHECK: %[[B:.*]] = "sw.pad"(%arg1, {{.*}}high = array<i64: 0, 7>
// CHECK: %[[PADDED:.*]] = "sw.matmul"(%arg0, %[[B]])
// CHECK: "sw.slice"(%[[PADDED]])
func.func @odd_columns_are_padded_and_then_left_out(%a: !even, %b: !odd) -> !odd {
  %0 = "sw.matmul"(%a, %b) : (!even, !odd) -> !odd
  return %0 : !odd
}

// CHECK-LABEL: @bytes_are_copied_to_lie_along_the_sum
// CHECK: %[[B:.*]] = "sw.contiguous"(%arg1) {remark = "a product reads each element many times
// CHECK: "sw.matmul"(%arg0, %[[B]])
func.func @bytes_are_copied_to_lie_along_the_sum(%a: !bytes, %b: !bytes) -> !sums {
  %0 = "sw.matmul"(%a, %b) : (!bytes, !bytes) -> !sums
  return %0 : !sums
}

// CHECK-LABEL: @not_what_is_read_only_once
// CHECK-NEXT: "sw.matmul"(%arg0, %arg1)
func.func @not_what_is_read_only_once(%a: !row, %b: !odd_t) -> !result_row {
  %0 = "sw.matmul"(%a, %b) : (!row, !odd_t) -> !result_row
  return %0 : !result_row
}
