// RUN: stridewise-opt %s --split-input-file --fuse-kernels --narrow-precision=precision=f16 | FileCheck %s
// RUN: stridewise-opt %s --split-input-file --fuse-kernels --narrow-precision=precision=tf32 \
// RUN:   | FileCheck %s --check-prefix=TF32 --implicit-check-not=f16
// RUN: stridewise-opt %s --split-input-file --fuse-kernels --narrow-precision='precision=f16 keep-f32=first,MatMul' \
// RUN:   | FileCheck %s --check-prefix=KEPT --implicit-check-not=f16

// The weight and the value between the kernels are narrowed. The input and the output are not.
// CHECK-COUNT-2: "sw.matmul"{{.*}} {precision = "f16"}
// CHECK-LABEL: @two_layers
// CHECK: %[[WEIGHT:.*]] = "sw.cast"{{.*}} -> !f16_32x32
// CHECK: call @matmul_0(%arg0, %[[WEIGHT]]) : (!f32_32x32, {{.*}} -> !f16_32x32
// CHECK: call @matmul_1{{.*}} -> !f32_32x32
// TF32-COUNT-2: "sw.matmul"{{.*}} {precision = "tf32"}
// KEPT-COUNT-2: "sw.matmul"(%arg0, %arg1) :
!x = tensor<32x32xf32, #sw.strides<[32, 1]>>
func.func @two_layers(%x: !x) -> !x {
  %w = "sw.weight"() {file = "weights.bin", offset = 0} : () -> !x
  %0 = "sw.matmul"(%x, %w) : (!x, !x) -> !x loc("first"("Gemm"))
  %1 = "sw.matmul"(%0, %x) : (!x, !x) -> !x loc("second"("MatMul"))
  return %1 : !x
}

// -----
// A mask is far outside f16's range, and so is whatever it has been added to.
// CHECK-LABEL: @masked_scores
// CHECK-NOT: f16
// CHECK: return
!x = tensor<32x32xf32, #sw.strides<[32, 1]>>
func.func @masked_scores(%x: !x) -> !x {
  %mask = "sw.constant"() {value = dense<-3.0e38> : tensor<32x32xf32>} : () -> !x
  %scores = "sw.matmul"(%x, %x) : (!x, !x) -> !x loc("scores"("MatMul"))
  %masked = "sw.binary"(%scores, %mask) {kind = "add"} : (!x, !x) -> !x
  %y = "sw.scan"(%masked) {axis = 1, kind = "max"} : (!x) -> !x
  return %y : !x
}
