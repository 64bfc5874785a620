// RUN: stridewise-opt %s --merge-matmuls --eliminate-contiguous | FileCheck %s

!x = tensor<4x4xf32, #sw.strides<[4, 1]>>
!wide = tensor<64x64xf32, #sw.strides<[64, 1]>>
!codes = tensor<64x64xi8, #sw.strides<[64, 1]>>

// CHECK-LABEL: @projections_that_feed_a_matmul_with_their_biases
// CHECK: %[[WEIGHTS:.*]] = "sw.concat"
// CHECK: %[[WIDE:.*]] = "sw.matmul"(%arg0, %{{.*}}) {{.*}} -> !f32_4x8
// CHECK: %[[SUM:.*]] = "sw.binary"(%[[WIDE]],
// CHECK-DAG: %[[Q:.*]] = "sw.slice"(%[[SUM]]) {starts = array<i64: 0, 0>
// CHECK-DAG: %[[K:.*]] = "sw.slice"(%[[SUM]]) {starts = array<i64: 0, 4>
// CHECK: "sw.matmul"(%[[Q]], %[[K]])
func.func @projections_that_feed_a_matmul_with_their_biases(%x: !x) -> !x {
  %a = "sw.weight"() {file = "w.bin", offset = 0} : () -> !x
  %b = "sw.weight"() {file = "w.bin", offset = 64} : () -> !x
  %0 = "sw.matmul"(%x, %a) : (!x, !x) -> !x
  %q = "sw.binary"(%0, %b) {kind = "add"} : (!x, !x) -> !x
  %1 = "sw.matmul"(%x, %b) : (!x, !x) -> !x
  %k = "sw.binary"(%a, %1) {kind = "add"} : (!x, !x) -> !x
  %2 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  return %2 : !x
}

// CHECK-LABEL: @gates_are_interleaved
// CHECK: %[[WIDE:.*]] = "sw.matmul"(%arg0, %{{.*}}) {{.*}} -> !f32_4x8
// CHECK-DAG: %[[GATE:.*]] = "sw.slice"(%[[WIDE]]) {starts = array<i64: 0, 0>, steps = array<i64: 1, 2>
// CHECK-DAG: %[[UP:.*]] = "sw.slice"(%[[WIDE]]) {starts = array<i64: 0, 1>, steps = array<i64: 1, 2>
// CHECK: "sw.binary"(%[[GATE]], %[[UP]])
func.func @gates_are_interleaved(%x: !x) -> !x {
  %a = "sw.weight"() {file = "w.bin", offset = 0} : () -> !x
  %b = "sw.weight"() {file = "w.bin", offset = 64} : () -> !x
  %gate = "sw.matmul"(%x, %a) : (!x, !x) -> !x
  %up = "sw.matmul"(%x, %b) : (!x, !x) -> !x
  %0 = "sw.binary"(%gate, %up) {kind = "multiply"} : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @not_where_an_epilogue_would_be_lost
// CHECK-NOT: sw.concat
func.func @not_where_an_epilogue_would_be_lost(%x: !x) -> (!x, !x) {
  %a = "sw.weight"() {file = "w.bin", offset = 0} : () -> !x
  %b = "sw.weight"() {file = "w.bin", offset = 64} : () -> !x
  %0 = "sw.matmul"(%x, %a) : (!x, !x) -> !x
  %1 = "sw.matmul"(%x, %b) : (!x, !x) -> !x
  %2 = "sw.unary"(%0) {kind = "tanh"} : (!x) -> !x
  %3 = "sw.unary"(%1) {kind = "tanh"} : (!x) -> !x
  return %2, %3 : !x, !x
}

// CHECK-LABEL: @not_weights_known_only_at_run_time
// CHECK-NOT: sw.concat
func.func @not_weights_known_only_at_run_time(%x: !x, %a: !x, %b: !x) -> !x {
  %q = "sw.matmul"(%x, %a) : (!x, !x) -> !x
  %k = "sw.matmul"(%x, %b) : (!x, !x) -> !x
  %0 = "sw.matmul"(%q, %k) : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @quantised_weights_are_joined_as_codes
// CHECK: %[[CODES:.*]] = "sw.concat"{{.*}} -> !i8_64x128
// CHECK: "sw.cast"(%[[CODES]])
// CHECK: "sw.matmul"(%arg0, %{{.*}}) {{.*}} -> !f32_64x128
func.func @quantised_weights_are_joined_as_codes(%x: !wide) -> !wide {
  %a = "sw.weight"() {file = "w.bin", offset = 0} : () -> !codes
  %b = "sw.weight"() {file = "w.bin", offset = 4096} : () -> !codes
  %0 = "sw.cast"(%a) : (!codes) -> !wide
  %1 = "sw.cast"(%b) : (!codes) -> !wide
  %q = "sw.matmul"(%x, %0) : (!wide, !wide) -> !wide
  %k = "sw.matmul"(%x, %1) : (!wide, !wide) -> !wide
  %2 = "sw.matmul"(%q, %k) : (!wide, !wide) -> !wide
  return %2 : !wide
}

// CHECK-LABEL: @not_weights_that_are_decoded_differently
// CHECK-NOT: sw.concat
func.func @not_weights_that_are_decoded_differently(%x: !wide) -> !wide {
  %a = "sw.weight"() {file = "w.bin", offset = 0} : () -> !codes
  %0 = "sw.cast"(%a) : (!codes) -> !wide
  %1 = "sw.binary"(%0, %0) {kind = "multiply"} : (!wide, !wide) -> !wide
  %q = "sw.matmul"(%x, %0) : (!wide, !wide) -> !wide
  %k = "sw.matmul"(%x, %1) : (!wide, !wide) -> !wide
  %2 = "sw.matmul"(%q, %k) : (!wide, !wide) -> !wide
  return %2 : !wide
}
