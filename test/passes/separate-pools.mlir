// RUN: stridewise-opt %s --separate-pools | FileCheck %s

!image = tensor<8x20x20xf16, #sw.strides<[400, 20, 1]>>

// CHECK-LABEL: @a_large_sum_takes_two_steps_in_f32
// CHECK: "sw.pool"{{.*}}window = array<i64: 13>{{.*}} -> !f32_8x20x20
// CHECK: "sw.pool"{{.*}}window = array<i64: 13, 1>{{.*}} -> !f32_8x20x20
// CHECK: "sw.cast"
func.func @a_large_sum_takes_two_steps_in_f32(%x: !image) -> !image {
  %0 = "sw.pool"(%x) {kind = "sum", window = array<i64: 13, 13>, strides = array<i64: 1, 1>,
                      dilations = array<i64: 1, 1>, low = array<i64: 6, 6>, high = array<i64: 6, 6>}
      : (!image) -> !image
  return %0 : !image
}

// CHECK-LABEL: @a_small_window_takes_one
// CHECK-NEXT: "sw.pool"
// CHECK-NEXT: return
func.func @a_small_window_takes_one(%x: !image) -> !image {
  %0 = "sw.pool"(%x) {kind = "max", window = array<i64: 3, 3>, strides = array<i64: 1, 1>,
                      dilations = array<i64: 1, 1>, low = array<i64: 1, 1>, high = array<i64: 1, 1>}
      : (!image) -> !image
  return %0 : !image
}
