// RUN: stridewise-opt %s --split-input-file --verify-diagnostics

!keys = tensor<2x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x8xi32, #sw.strides<[8, 8, 1]>>
func.func @batches_differ(%keys: !keys, %order: !order) {
  // expected-error@below {{positions of shape (1, 1, 8) are not rows for keys of shape (2, 8)}}
  %0 = "sw.sort"(%keys, %order) {count = 8, descending = false, merge = false} : (!keys, !order) -> !order
  return
}

// -----
!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x8xi64, #sw.strides<[8, 8, 1]>>
func.func @wide_positions(%keys: !keys, %order: !order) {
  // expected-error@below {{positions must be i32, not i64}}
  %0 = "sw.sort"(%keys, %order) {count = 8, descending = false, merge = false} : (!keys, !order) -> !order
  return
}

// -----
!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x8xi32, #sw.strides<[8, 8, 1]>>
func.func @keeps_too_many(%keys: !keys, %order: !order) {
  // expected-error@below {{cannot keep 9 positions of 8}}
  %0 = "sw.sort"(%keys, %order) {count = 9, descending = false, merge = false} : (!keys, !order) -> !order
  return
}

// -----
!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x7xi32, #sw.strides<[7, 7, 1]>>
func.func @odd_merge(%keys: !keys, %order: !order) {
  // expected-error@below {{a row of 7 has no two halves to merge}}
  %0 = "sw.sort"(%keys, %order) {count = 7, descending = false, merge = true} : (!keys, !order) -> !order
  return
}

// -----
!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x4096xi32, #sw.strides<[4096, 4096, 1]>>
func.func @long_row(%keys: !keys, %order: !order) {
  // expected-error@below {{a row of 4096 is longer than 2048; sort its parts and merge them}}
  %0 = "sw.sort"(%keys, %order) {count = 4096, descending = false, merge = false} : (!keys, !order) -> !order
  return
}

// -----
!keys = tensor<1x8xf32, #sw.strides<[8, 1]>>
!order = tensor<1x1x8xi32, #sw.strides<[8, 8, 1]>>
!level = tensor<i32, #sw.strides<[]>>
func.func @level_without_merge(%keys: !keys, %order: !order, %level: !level) {
  // expected-error@below {{a level must be one i32, for a merge that keeps every position}}
  %0 = "sw.sort"(%keys, %order, %level) {count = 8, descending = false, merge = false}
    : (!keys, !order, !level) -> !order
  return
}

// -----
!x = tensor<8xi32, #sw.strides<[1]>>
func.func @search_without_rows(%x: !x) {
  // expected-error@below {{search takes a matrix, not shape (8,)}}
  %0 = "sw.search"(%x) {count = 8} : (!x) -> !x
  return
}

// -----
!x = tensor<1x8xi32, #sw.strides<[8, 1]>>
func.func @negative_count(%x: !x) {
  // expected-error@below {{i32 positions cannot number -1 elements}}
  %0 = "sw.search"(%x) {count = -1} : (!x) -> !x
  return
}

// -----
!x = tensor<2x8x1xf32, #sw.strides<[8, 1, 1]>>
!bounds = tensor<1x8xi32, #sw.strides<[8, 1]>>
func.func @too_few_segments(%x: !x, %bounds: !bounds) {
  // expected-error@below {{bounds of shape (1, 8) are not segments of shape (2, 8, 1)}}
  %0 = "sw.segment_reduce"(%x, %bounds, %bounds) {kind = "sum"} : (!x, !bounds, !bounds) -> !x
  return
}
