"""What PyTorch's decompositions and unfrozen weights must not cost."""

import math

from helpers.torch_checks import check, check_each, normal, torch

F = torch.nn.functional


def arguments(program, *, written=False):
    return [a.spec for launch in program.launches for a in launch.arguments if a.written == written]


def test_16_bit_tensors_are_not_stored_wide_around_an_operator_that_widens_them():
    def function(x, w):
        enlarged = F.interpolate(F.conv2d(x, w), scale_factor=2, mode="bilinear")
        return F.conv2d(F.pad(F.conv2d(enlarged, w), (1, 1, 1, 1), mode="reflect"), w)

    x, w = normal(1, 16, 32, 32).half(), normal(16, 16, 1, 1).half() / 4
    (program,) = check(function, x, w, tolerance=5e-3)
    assert {spec.dtype.itemsize for spec in arguments(program, written=True)} == {2}


def test_a_large_convolution_packs_a_weight_that_is_an_input():
    (program,) = check(F.conv2d, normal(1, 32, 20, 20), normal(64, 32, 3, 3))
    assert (64, 32, 3, 3) in {spec.shape for spec in arguments(program, written=True) if spec.strides[1] == 1}


def test_a_large_product_reads_what_autocast_has_narrowed_once():
    with torch.autocast("cpu", torch.bfloat16):
        (program,) = check(F.linear, normal(512, 256).bfloat16(), normal(256, 256))
    assert {a.spec.dtype.itemsize for a in program.launches[-1].arguments} == {2}


def test_a_mask_that_is_aligned_as_on_a_gpu_is_not_expanded():
    def function(x, keeps):
        mask = torch.where(keeps[:, None, None].expand(2, 1, 21, 21), 0.0, -math.inf)
        return F.scaled_dot_product_attention(x, x, x, F.pad(mask, (0, 3))[..., :21].expand(2, 2, 21, 21))

    (program,) = check(function, normal(2, 2, 21, 16), torch.arange(21) < torch.tensor([[21], [9]]))
    assert all(spec.span <= 2 * 21 for spec in arguments(program) if spec.shape[-1] != 16)


def test_an_adaptive_pool_with_uneven_windows_is_one_reduction():
    (program,) = check(lambda x: F.adaptive_avg_pool2d(x, (3, 2)), normal(1, 4, 31, 29))
    assert len(program.launches) == 1


def test_a_mask_that_hides_no_query_is_not_read():
    def function(x, keeps):
        return F.scaled_dot_product_attention(x, x, x, (torch.arange(300) >= 0)[:, None] & keeps)

    (program,) = check(function, normal(1, 1, 300, 8), torch.arange(300) < 200)
    assert [spec.shape for spec in arguments(program) if spec.dtype == bool] == [(300,)]


def test_floats_that_dynamo_makes_inputs_are_compiled_in_until_they_change():
    def function(x, epsilon, scale):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) / (x[0] * scale)

    x = normal(3, 8)
    floats = (1e-6, 0.0), (1e-6, 0.0), (1e-6, -0.0), (1e-6, 2.0), (0.5, 2.0), (0.25, 3.0)
    programs = check_each(function, [(x, *each) for each in floats], dynamic=True)
    assert [len(program.inputs) for program in programs] == [1, 2, 3]


def test_a_batchnorm_whose_weights_are_inputs_takes_each_root_once():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 1), torch.nn.BatchNorm2d(16)).eval()
    model[1].running_var.uniform_(0.5, 2)
    (program,) = check(model, normal(1, 8, 32, 32))
    assert ["sqrt" in launch.kernel for launch in program.launches] == [True, False]
