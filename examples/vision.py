"""Convert a vision encoder and fine-tune it on a directory with one subdirectory of images for each class.

python examples/vision.py google/vit-base-patch16-224 my_images out/vit
"""

import sys
from pathlib import Path

from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainingArguments

from mhc_transformers import MHCTrainer, add_lora, convert_checkpoint

source, images, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
convert_checkpoint(source, output / "converted")

classes = sorted(directory.name for directory in images.iterdir() if directory.is_dir())
labels = {"id2label": dict(enumerate(classes)), "label2id": {name: index for index, name in enumerate(classes)}}
processor = AutoImageProcessor.from_pretrained(output / "converted")
model = AutoModelForImageClassification.from_pretrained(output / "converted", ignore_mismatched_sizes=True, **labels)


def collate(rows: list[dict]) -> dict:
    batch = processor([Image.open(row["path"]).convert("RGB") for row in rows], return_tensors="pt")
    return {
        "pixel_values": batch.pixel_values,
        "labels": batch.pixel_values.new_tensor([row["label"] for row in rows]).long(),
    }


rows = [{"path": path, "label": index} for index, name in enumerate(classes) for path in (images / name).iterdir()]
fields = {"learning_rate": 1e-3, "logging_steps": 1, "remove_unused_columns": False, "save_strategy": "no"}
trainer = MHCTrainer(add_lora(model), TrainingArguments(output, **fields), collate, rows)
trainer.train()
trainer.model.merge_and_unload().save_pretrained(output / "tuned")
processor.save_pretrained(output / "tuned")
