// RUN: stridewise-opt %s --record-requirements | FileCheck %s

// CHECK-LABEL: @lists_what_a_slice_requires
// CHECK-SAME: sw.requires = [{{.*}}n steps of 1 from 0 do not fit in axis 0", that = "n <= 16"}]
!table = tensor<16xf32, #sw.strides<[1]>>
!x = tensor<?xf32, {dims = {n = "1..64"}, sizes = ["n"], strides = [1]}>
func.func @lists_what_a_slice_requires(%table: !table, %x: !x) -> !x {
  %y = "sw.slice"(%table) {starts = array<i64: 0>, steps = array<i64: 1>} : (!table) -> !x
  return %y : !x
}
