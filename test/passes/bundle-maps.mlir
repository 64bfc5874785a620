// RUN: stridewise-opt %s --bundle-maps | FileCheck %s

!x = tensor<128xf32, #sw.strides<[1]>>
func.func private @small(%a: !x) -> !x {
  %0 = "sw.unary"(%a) {kind = "exp"} : (!x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @independent_maps_share_a_launch
// CHECK-NEXT: %[[BOTH:.*]]:2 = call @{{.*}}(%arg0, %arg1)
// CHECK-NEXT: return %[[BOTH]]#0, %[[BOTH]]#1
func.func @independent_maps_share_a_launch(%x: !x, %y: !x) -> (!x, !x) {
  %0 = call @small(%x) : (!x) -> !x
  %1 = call @small(%y) : (!x) -> !x
  return %0, %1 : !x, !x
}

// CHECK-LABEL: @a_map_waits_for_what_it_reads
// CHECK-NEXT: %[[FIRST:.*]] = call @{{.*}}(%arg0)
// CHECK-NEXT: call @{{.*}}(%[[FIRST]])
func.func @a_map_waits_for_what_it_reads(%x: !x) -> !x {
  %0 = call @small(%x) : (!x) -> !x
  %1 = call @small(%0) : (!x) -> !x
  return %1 : !x
}

!large = tensor<1048576xf32, #sw.strides<[1]>>
func.func private @large(%a: !large) -> !large {
  %0 = "sw.unary"(%a) {kind = "exp"} : (!large) -> !large
  return %0 : !large
}

// CHECK-LABEL: @large_maps_stay_apart
// CHECK-NEXT: call @{{.*}}(%arg0)
// CHECK-NEXT: call @{{.*}}(%arg1)
func.func @large_maps_stay_apart(%x: !large, %y: !large) -> (!large, !large) {
  %0 = call @large(%x) : (!large) -> !large
  %1 = call @large(%y) : (!large) -> !large
  return %0, %1 : !large, !large
}
