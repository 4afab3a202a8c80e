"""Every Triton kernel against its PyTorch version, which is run on the CPU."""

import pytest
import torch

from rainband.tensors import positions
from rainband.tensors.codecs import DENSE, Bf16, Int4, Int8, TopK
from rainband.trainer.device.kernels.choice import Change, Kernels, Momentum
from rainband.trainer.device.kernels.fused import FusedKernels

PLAIN, FUSED = Kernels(), FusedKernels()
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
GUARD = 300

# The interpreter computes with NumPy, which remarks on every NaN and overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
by_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
CODECS = {"bf16": Bf16(), "int8": Int8(), "int4": Int4(), "topk": TopK(0.1)}
by_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


@pytest.fixture(params=[0, 1, 255, 2049, 5000, "zeros", "nan", "inf", "-inf", "denormal", "huge"])
def make(request):
    """Makes the vectors of one case. What is special about it lies in all of them."""
    case, generator = request.param, torch.Generator().manual_seed(0)

    def make(dtype=torch.float32):
        count, limits = case if isinstance(case, int) else 700, torch.finfo(dtype)
        values = torch.randn(count, generator=generator, dtype=torch.float64)
        if case in ("nan", "inf", "-inf"):
            values[torch.randint(256, 512, [1], generator=generator)] = float(case)
        scale = {"zeros": 0, "denormal": limits.tiny / 8, "huge": limits.max / 100}.get(case, 1)
        return (values * scale).to(dtype)

    return make


class Copies:
    """Each tensor on the device, with a guard after it that no kernel may touch."""

    def __init__(self, device, *tensors):
        self._wholes = [torch.cat([t, t.new_full([GUARD], 3)]).to(device) for t in tensors]
        self.tensors = [whole[:-GUARD] for whole in self._wholes]

    def assert_match(self, *expected, roundings=0, scale=None):
        for whole, tensor in zip(self._wholes, expected, strict=True):
            assert (whole[-GUARD:] == 3).all()
            assert_same(whole[:-GUARD].cpu(), tensor, roundings, scale)


def assert_same(actual, expected, roundings=0, scale=None):
    """A GPU fuses a multiplication with an addition, which `roundings` allows for."""
    finite, limits = expected.isfinite(), torch.finfo(expected.dtype)
    assert torch.equal(actual.isfinite(), finite)
    if finite.any():
        size = max(expected[finite].abs().max().item(), scale or 0, limits.tiny)
        error = (actual[finite].double() - expected[finite].double()).abs().max()
        assert error <= roundings * limits.eps * size


def largest(*tensors):
    return max(t.nan_to_num(0, 0, 0).abs().max().item() if len(t) else 0 for t in tensors)


@by_dtype
@pytest.mark.parametrize(
    ("alpha", "moves"), [(0.3, True), (1.0, False)], ids=["elastic", "averaging"]
)
def test_the_change_from_the_centre(make, device, dtype, alpha, moves):
    x, centre, out = (make(dtype) for _ in range(3))
    copies = Copies(device, x, centre, out)
    PLAIN.change(x, Change(centre, alpha, moves), out)
    its_x, its_centre, its_out = copies.tensors
    FUSED.change(its_x, Change(its_centre, alpha, moves), its_out)
    copies.assert_match(x, centre, out, roundings=device == "cuda")


@by_dtype
@pytest.mark.parametrize(("add", "decay"), [(False, 0.0), (True, 0.01)])
def test_accumulation_with_momentum(make, device, dtype, add, decay):
    tensors = [make(dtype) for _ in range(4)]
    copies = Copies(device, *tensors)
    for kernels, (gradient, out, velocity, weights) in ((PLAIN, tensors), (FUSED, copies.tensors)):
        kernels.accumulate(gradient, out, add, Momentum(velocity, weights, 0.9, decay))
    copies.assert_match(*tensors, roundings=2)


@by_dtype
def test_the_squared_norm_is_nan_just_when_a_value_is_not_finite(make, device, dtype):
    values = make(dtype)
    expected, actual = PLAIN.squared_norm(values), FUSED.squared_norm(values.to(device))
    assert actual.device.type == device
    assert bool(actual.isnan()) == bool(expected.isnan()) == (not values.isfinite().all())
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-5, atol=0, equal_nan=True)


@by_codec
@pytest.mark.parametrize("feedback", [False, True], ids=["alone", "feedback"])
@pytest.mark.parametrize("moves", [None, False, True], ids=["values", "averaging", "elastic"])
def test_encoding(make, device, codec, feedback, moves):
    tensors = [make() for _ in range(3)]
    copies, scale = Copies(device, *tensors), largest(*tensors)
    data = []
    for kernels, (x, centre, residual) in ((PLAIN, tensors), (FUSED, copies.tensors)):
        change = None if moves is None else Change(centre, 0.3 if moves else 1.0, moves)
        data.append(kernels.encode(codec, x, residual if feedback else None, change).cpu())
    expected, actual = (torch.empty_like(tensors[0]) for _ in range(2))
    codec.decode(data[0], expected)
    codec.decode(data[1], actual)
    if device == "cpu":
        copies.assert_match(*tensors)
        assert_same(actual, expected)
        assert torch.equal(*data) or not expected.isfinite().all()
    else:  # a last bit can tip a value to the next level, and the residual then makes up for it
        assert_same(actual, expected, roundings=2**21 if isinstance(codec, Int4) else 2**17)
        assert_same(copies.tensors[0].cpu(), tensors[0], roundings=1, scale=scale)
        if feedback:
            whole = actual + copies.tensors[2].cpu()
            assert_same(whole, expected + tensors[2], roundings=8, scale=scale)


@pytest.mark.parametrize("codec", DENSE.values(), ids=lambda codec: type(codec).__name__)
@pytest.mark.parametrize("add", [False, True], ids=["set", "add"])
def test_decoding_pytorchs_bytes(make, device, codec, add):
    data, out = codec.encode(make()), make()
    copies = Copies(device, out)
    codec.decode(data, out, add)
    FUSED.decode(codec, data.to(device), *copies.tensors, add)
    copies.assert_match(out, roundings=device == "cuda")


@pytest.mark.parametrize("kept", [1, 3, 100, 2049, 5000])
def test_positions_of_every_width_are_packed_alike(device, kept):
    values, codec = torch.randperm(5000).float(), TopK(kept / 5000)
    size = 4 + 4 * positions.words(kept, 5000)
    data = FUSED.encode(codec, values.to(device), None).cpu()
    assert torch.equal(data[:size], codec.encode(values)[:size])


@pytest.mark.usefixtures("gpu")
def test_offsets_reach_past_two_billion():
    x = torch.zeros(2**31 + 5000, dtype=torch.float16, device="cuda")
    x[-1] = 4
    FUSED.change(x, Change(torch.zeros_like(x), 0.25, moves=True), torch.empty_like(x))
    assert FUSED.squared_norm(x).item() == 9
