// A chain of products by a 4 × 4 weight, and then one by a 4 × 8 weight.
// DEFINE: %{count} =
// DEFINE: %{chain} = python -c "import functools, stridewise as sw; g = sw.Graph(); \
// DEFINE:   x = g.input('x', (sw.Dim('n', 1, 64), 4)); w, last = g.input('w', (4, 4)), g.input('last', (4, 8)); \
// DEFINE:   g.output('y', functools.reduce(g.matmul, [w] * %{count}, x) @ last); print(g)" \
// DEFINE:   | stridewise-opt --fuse-kernels --mark-frequency

// REDEFINE: %{count} = 31
// RUN: %{chain} | FileCheck %s --implicit-check-not=sw.frequency
// CHECK-COUNT-31: attributes {sw.frequency = "frequent"}
// CHECK: func.func private @{{.*}}_4x8{{.*}} attributes {sw.frequency = "rare"}

// In a short program, every kernel counts.
// REDEFINE: %{count} = 30
// RUN: %{chain} | FileCheck %s --check-prefix=SHORT --implicit-check-not=sw.frequency
// SHORT: func.func @main
