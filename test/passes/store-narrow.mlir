// RUN: stridewise-opt %s --store-narrow --split-input-file | FileCheck %s

!half = tensor<128x128xf16, #sw.strides<[128, 1]>>
!single = tensor<128x128xf32, #sw.strides<[128, 1]>>

func.func private @widens(%x: !half) -> !single {
  %0 = "sw.unary"(%x) {kind = "exp"} : (!half) -> !half
  %1 = "sw.cast"(%0) : (!half) -> !single
  return %1 : !single
}

// CHECK: func.func private @reads(%[[X:.*]]: {{.*}}f16
// CHECK-NEXT: "sw.cast"(%[[X]]) {{.*}} -> {{.*}}f32
func.func private @reads(%x: !single) -> !single {
  %0 = "sw.unary"(%x) {kind = "abs"} : (!single) -> !single
  return %0 : !single
}

// What is returned keeps its type.
// CHECK-LABEL: @only_just_widened
// CHECK-NEXT: call @widens{{.*}} -> {{.*}}f16
// CHECK-NEXT: call @reads{{.*}} -> {{.*}}f32
// CHECK-NEXT: call @widens{{.*}} -> {{.*}}f32
func.func @only_just_widened(%x: !half) -> (!single, !single) {
  %0 = call @widens(%x) : (!half) -> !single
  %1 = call @reads(%0) : (!single) -> !single
  %2 = call @widens(%x) : (!half) -> !single
  return %1, %2 : !single, !single
}

// -----

!half = tensor<128x128xf16, #sw.strides<[128, 1]>>
!single = tensor<128x128xf32, #sw.strides<[128, 1]>>
!transposed = tensor<128x128xf32, #sw.strides<[1, 128]>>

func.func private @computes(%x: !single) -> !single {
  %0 = "sw.unary"(%x) {kind = "exp"} : (!single) -> !single
  return %0 : !single
}

// CHECK: func.func private @narrows(%{{.*}}f16
// CHECK-NEXT: "sw.transpose"{{.*}} -> {{.*}}f16
// CHECK-NOT: sw.cast
// CHECK: return
func.func private @narrows(%x: !single) -> !half {
  %0 = "sw.transpose"(%x) {permutation = array<i64: 1, 0>} : (!single) -> !transposed
  %1 = "sw.cast"(%0) : (!transposed) -> !half
  %2 = "sw.matmul"(%1, %1) : (!half, !half) -> !half
  return %2 : !half
}

// CHECK-LABEL: @only_if_every_reader_narrows
// CHECK-NEXT: call @computes{{.*}} -> {{.*}}f16
// CHECK-NEXT: call @narrows(
// CHECK-NEXT: call @computes{{.*}} -> {{.*}}f32
func.func @only_if_every_reader_narrows(%x: !single) -> (!half, !half, !single) {
  %0 = call @computes(%x) : (!single) -> !single
  %1 = call @narrows(%0) : (!single) -> !half
  %2 = call @computes(%x) : (!single) -> !single
  %3 = call @narrows(%2) : (!single) -> !half
  %4 = call @computes(%2) : (!single) -> !single
  return %1, %3, %4 : !half, !half, !single
}
