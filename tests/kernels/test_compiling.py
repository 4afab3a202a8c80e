"""Every form of every kernel that the worker launches compiles for A100 and H100, without a GPU."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from rainband.tensors.codecs import Bf16, Int4, Int8, TopK

POINTERS = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    command = [sys.executable, "-m", __name__, str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    compiled = done.stdout.split()
    counts = {name: compiled.count(name) for name in compiled}
    assert counts == {
        "encode": 29,
        "decode": 6,
        "pack_positions": 3,
        "accumulate": 8,
        "squared_norm": 4,
    }


class Compiler:
    """Stands in for a program, and compiles whatever would have been launched."""

    def __init__(self, program, capability):
        self._program, self._capability = program, capability

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *arguments):
        from triton import compile as compile_program
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        signature, constants = {}, {}
        for parameter, value in zip(self._program.params, arguments, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[parameter.name] = POINTERS[value.dtype]
            else:
                signature[parameter.name] = parameter.annotation_type or "i32"
        source = ASTSource(self._program, signature, constants)
        kernel = compile_program(source, target=GPUTarget("cuda", self._capability, 32))
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        pointer_steps = [line for line in kernel.asm["ttir"].splitlines() if "tt.addptr" in line]
        assert any("xi64>" in line for line in pointer_steps)
        assert not any("xi32>" in line for line in pointer_steps)
        print(self._program.__name__)


def compile_all(capability):
    from rainband.trainer.device.kernels import programs
    from rainband.trainer.device.kernels.choice import Change, Momentum
    from rainband.trainer.device.kernels.fused import FusedKernels

    for name in ("encode", "decode", "pack_positions", "accumulate", "squared_norm"):
        setattr(programs, name, Compiler(getattr(programs, name), capability))
    kernels = FusedKernels()
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        x = torch.zeros(8, dtype=dtype)
        kernels.squared_norm(x)
        for switch in (False, True):
            kernels.change(x, Change(x, 0.5, moves=switch), x)
            kernels.accumulate(x, x, switch, Momentum(x, x, 0.9, 0.1 * switch))
    x = torch.zeros(8)
    for codec, add in product((Bf16(), Int8(), Int4()), (False, True)):
        kernels.decode(codec, codec.encode(x), x, add)
    for codec in (Bf16(), Int8(), Int4()):
        for residual, change in [
            *product([x], [None, Change(x), Change(x, 0.5, moves=True)]),
            *product([None], [None, Change(x)]),
        ]:
            kernels.encode(codec, x, residual, change)
    for change in (None, Change(x), Change(x, 0.5, moves=True)):
        kernels.encode(TopK(0.25), x, x, change)


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
