"""Importing the peers' kernels without their engines, whose packages need native libraries that aren't installed.

`make peers` unpacks the wheels into `.peers/engines`, which stays off the path. PEER_ENGINES names another directory.
"""

import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

ENGINES = Path(os.environ.get("PEER_ENGINES", ".peers/engines")).resolve()


def create_module(name: str, **attributes: object) -> None:
    """Register an empty module, through which the submodules in ENGINES can still be imported."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __path__=[str(ENGINES / name.replace(".", "/"))])


@cache
def import_transformer_engine() -> ModuleType:
    packages = ("", ".common", ".common.triton", ".pytorch", ".pytorch.triton", ".pytorch.cpp_extensions")
    for name in (*packages, ".pytorch.cpp_extensions.gemm", ".pytorch.device"):
        create_module(f"transformer_engine{name}", general_gemm=None, te_device_type=lambda: "cuda")
    kernels = import_module("transformer_engine.pytorch.triton.mhc")
    del sys.modules["transformer_engine"]  # other libraries would take it for the real one
    return kernels


@cache
def import_vllm_deep_gemm() -> ModuleType:
    for name in ("vllm", "vllm.third_party"):
        create_module(name)
    deep_gemm = import_module("vllm.third_party.deep_gemm")
    deep_gemm.set_pdl(True)
    return deep_gemm


@cache
def import_vllm() -> ModuleType:
    """Return vLLM's TileLang kernels, set up as on a Hopper GPU: with DeepGEMM and programmatic dependent launch."""
    gemm = import_vllm_deep_gemm().tf32_hc_prenorm_gemm
    platform = SimpleNamespace(device_type="cuda", has_device_capability=lambda capability: capability <= 90)
    vars(platform).update(is_cuda=lambda: True, is_rocm=lambda: False, is_arch_support_pdl=lambda: True)
    for name in ("", ".kernels", ".kernels.mhc", ".warmup"):
        create_module(f"vllm.model_executor{name}")
    create_module("vllm.platforms", current_platform=platform)
    create_module("vllm.utils")
    create_module("vllm.utils.import_utils", has_tilelang=lambda: True)
    create_module("vllm.utils.torch_utils", direct_register_custom_op=lambda *_, **__: None)
    create_module("vllm.utils.deep_gemm", tf32_hc_prenorm_gemm=gemm, is_deep_gemm_supported=lambda: True)
    return import_module("vllm.model_executor.kernels.mhc.tilelang")


@cache
def import_deep_gemm() -> ModuleType:
    """Return SGLang's build of DeepGEMM, which has `mega_mhc`. It can't share a process with vLLM's build."""
    sys.path.append(str(ENGINES))
    deep_gemm = import_module("deep_gemm")
    sys.path.pop()
    deep_gemm.set_pdl(True)
    return deep_gemm


@cache
def import_torchtitan_norm() -> ModuleType:
    """Return the norm of torchtitan's gated residual. That module needs only PyTorch and Triton."""
    for name in ("torchtitan_recipes", "torchtitan_recipes.overrides"):
        create_module(name)
    return import_module("torchtitan_recipes.overrides.flash_next_grouped_rms_norm")
