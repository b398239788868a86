"""Convert a tiny model of every family in the installed Transformers, and print the docs' table of families.

python -m benchmarks.families [--vision-language] [MODEL_TYPE ...]
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from mhc_transformers import convert, convert_checkpoint
from mhc_transformers.modeling.plan import UnsupportedModelError

from .tiny import image_inputs, tiny_model

EXACT, WRONG, UNTESTED = "exact", "WRONG", "not tested"
IDS = torch.arange(3, 21).view(2, 9)


def text_inputs() -> dict[str, torch.Tensor]:
    mask = torch.ones_like(IDS)
    mask[0, :2] = 0
    return {"input_ids": IDS, "attention_mask": mask}


@torch.no_grad()
def behaviour(model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Logits of the inputs, and of generating with the cache."""
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return [model(**inputs).logits[real], *model.generate(**inputs, **options).logits]


def outcome(model_type: str, auto: Any = AutoModelForCausalLM) -> tuple[str, str]:
    """EXACT, "refused", WRONG or UNTESTED, and the cause."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        try:
            tiny_model(model_type, torch.bfloat16, auto).save_pretrained(directory / "source")
            source, report = auto.from_pretrained(directory / "source", output_loading_info=True)
            assert not report["missing_keys"]
            inputs = text_inputs() if auto is AutoModelForCausalLM else image_inputs(source)
            expected = behaviour(source, inputs)
        except Exception:
            return UNTESTED, "no tiny source runs"
        try:
            convert_checkpoint(directory / "source", directory / "converted")
            loaded = auto.from_pretrained(directory / "converted")
            loaded.save_pretrained(directory / "again")
            for model in (loaded, auto.from_pretrained(directory / "again"), convert(source)):
                if not all(map(torch.equal, behaviour(model, inputs), expected)):
                    return WRONG, "logits differ"
        except UnsupportedModelError as error:
            return "refused", str(error).partition(": ")[2].partition(". ")[0]
        except Exception as error:
            return WRONG, repr(error)[:300]
    return EXACT, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_type", nargs="*")
    parser.add_argument("--vision-language", action="store_true", help="these, on an image, in place of causal models")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    if args.vision_language:
        auto, types = AutoModelForImageTextToText, list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    else:
        causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        auto, types = AutoModelForCausalLM, [t for t in causal if "text_config" not in CONFIG_MAPPING[t].sub_configs]
    groups = defaultdict(list)
    for model_type in args.model_type or types:
        result, cause = outcome(model_type, auto)
        print(model_type, result, cause, file=sys.stderr)
        groups[result, cause.split(" (")[0].split(": ")[0]].append(model_type)
    print("| Result | Count | Model types |\n| --- | --- | --- |")
    for (result, cause), names in sorted(groups.items()):
        print(f"| {result}{cause and ': '}{cause} | {len(names)} | {', '.join(names)} |")
    sys.exit(any(result == WRONG for result, _ in groups))


if __name__ == "__main__":
    main()
