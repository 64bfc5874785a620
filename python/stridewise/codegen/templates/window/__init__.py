"""Pools, and convolutions too narrow for a GEMM: the problem, its schedules, and the kernel."""
