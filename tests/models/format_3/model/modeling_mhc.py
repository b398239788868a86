try:
    from mhc_transformers import (
        MHCConfig,
        MHCForCausalLM,
        MHCForQuestionAnswering,
        MHCForSequenceClassification,
        MHCForTokenClassification,
        MHCModel,
    )
except ModuleNotFoundError as error:
    if error.name != "mhc_transformers":
        raise
    raise ImportError(
        "This model needs the mhc-transformers package. Install it from a clone of its repository; it is not on PyPI."
    ) from None

__all__ = [
    "MHCConfig",
    "MHCForCausalLM",
    "MHCForQuestionAnswering",
    "MHCForSequenceClassification",
    "MHCForTokenClassification",
    "MHCModel",
]
