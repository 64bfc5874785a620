"""Arguments in the memory of a real GPU."""

from helpers import migraphx_programs
from runtime.cuda_gpu import needs_cuda


@needs_cuda
def test_runs_in_gpu_memory(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "cuda")
    migraphx_programs.check_runs_in_gpu_memory()
    migraphx_programs.check_dynamic_results_fill_buffers_of_the_largest_size()
    migraphx_programs.check_a_count_trims_results_in_gpu_memory()
