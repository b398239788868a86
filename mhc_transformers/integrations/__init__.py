"""Every workaround for a library, in one file for each.

Most have one cause: the library recognises a model by its class's name or its `model_type`, and ours say "mhc". On a
plain model with a plain adapter they change nothing. A patch whose target is gone raises when its library is imported.
"""

from functools import cache

from .patching import patch_after_import
from .pytorch import delay_exit_for_gloo

# By the file that has `patch_library`, the modules that it is called on.
EARLY_MODULES = {"peft": "peft", "fsdp": r"torch\.distributed\.fsdp", "deepspeed": r"deepspeed\.runtime\.engine"}
PATCHED_MODULES = {
    "transformers": r"transformers\.conversion_mapping",
    "transformers_serve": r"transformers\.cli\.serving\.model_manager",
    "accelerate": r"accelerate\.utils\.fsdp_utils",
    "trl": r"trl\.(trainer|experimental\.\w+)\.\w+_trainer",
    "liger": r"liger_kernel\.transformers\.monkey_patch",
}


@cache
def install_early_patches() -> None:
    """Importing the package calls this, since these patches can't wait for an `MHCConfig`.

    PEFT must refuse an adapter on a plain base, and the engines must keep a native model's connections float32.
    """
    for name, pattern in EARLY_MODULES.items():
        patch_after_import(pattern, f"{__name__}.{name}")


@cache
def install_patches() -> None:
    """Patch Transformers, Accelerate, DeepSpeed, PEFT, TRL and Liger-Kernel for converted models, once.

    Each library is patched now if it is imported, and otherwise when it is. Creating an `MHCConfig` calls this
    function, as does creating an `MHCTrainer`.
    """
    install_early_patches()
    for name, pattern in PATCHED_MODULES.items():
        patch_after_import(pattern, f"{__name__}.{name}")
    delay_exit_for_gloo()
