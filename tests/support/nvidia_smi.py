"""A mock `nvidia-smi`, and what it lists on some machines. Real UUIDs are longer."""

import shlex

WHOLE = """\
GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aa)
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bb)
"""
MIXED = """\
GPU 0: NVIDIA A100 80GB PCIe (UUID: GPU-aa)
  MIG 3g.40gb     Device  0: (UUID: MIG-a1)
  MIG 1g.10gb     Device  1: (UUID: MIG-a2)
GPU 1: NVIDIA A100 80GB PCIe (UUID: GPU-bb)
GPU 2: NVIDIA A100 80GB PCIe (UUID: GPU-cc)
GPU 3: NVIDIA A100 80GB PCIe (UUID: GPU-dd)
  MIG 7g.80gb     Device  0: (UUID: MIG-d1)
"""
"""GPU 2 is in MIG mode, and has no instance."""
NAMED_AFTER_THE_GPU = """\
GPU 0: A100-PCIE-40GB (UUID: GPU-aa)
  MIG 1c.3g.20gb Device 0: (UUID: MIG-GPU-aa/1/0)
  MIG 2c.3g.20gb Device 1: (UUID: MIG-GPU-aa/1/1)
"""
"""As some drivers have it."""
_MODES = "GPU-aa, Enabled\nGPU-bb, Disabled\nGPU-cc, Enabled\nGPU-dd, Enabled\n"


def install(folder, listing):
    """`folder` is for the front of PATH."""
    script = folder / "nvidia-smi"
    script.write_text(f"""#!/bin/sh
case "$*" in
    -L) printf %s {shlex.quote(listing)} ;;
    "--query-gpu=uuid,mig.mode.current --format=csv,noheader") printf %s {shlex.quote(_MODES)} ;;
    *) exit 2 ;;
esac
""")
    script.chmod(0o755)
