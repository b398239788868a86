"""All that is specific to mhc-transformers."""


def admit_cpu_tensors() -> None:
    """Treat the CPU as the GPU that is installed, on every backend. Call it again after changing the target."""
    from mhc_transformers.kernels import backends, decoding, self_check
    from mhc_transformers.kernels.fused import builds

    backends.GPUS.add("cpu")
    builds.builds.clear()
    self_check.verdicts.clear()
    decoding.eager_states.clear()
