"""Convert SmolLM2-135M, check its logits, fine-tune it on Python's own documentation, reload it and generate."""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import convert_checkpoint, finetune, inspect_model

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
Path("out").mkdir(exist_ok=True)
directory = Path(tempfile.mkdtemp(prefix="demo-", dir="out"))

print(f"\n1. Converting {source}")
convert_checkpoint(source, directory / "converted")
tokenizer = AutoTokenizer.from_pretrained(directory / "converted")
prompt = tokenizer('The "with" statement is used to', return_tensors="pt")
with torch.no_grad():
    plain, converted = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)(**prompt).logits
        for name in (source, directory / "converted")
    )
print(f"Largest difference between the two models' logits: {(plain - converted).abs().max().item()}")

print("\n2. Fine-tuning LoRA and the connections")
paragraphs = sorted({p for text in topics.values() for p in text.split("\n\n") if 300 < len(p) < 500})
options = {"max_length": 64, "max_steps": 30, "learning_rate": 1e-3, "save_strategy": "no"}
scores = finetune(directory / "converted", paragraphs, directory / "tuned", **options)
print(f"Held-out perplexity: {scores['before']['perplexity']:.2f} before, {scores['after']['perplexity']:.2f} after")

print(f"\n3. Reloading {directory / 'tuned'} and generating")
model = AutoModelForCausalLM.from_pretrained(directory / "tuned", dtype=torch.float32)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]))

print("\n4. Inspecting the streams")
report = inspect_model(model, paragraphs[:8], tokenizer)
report.write_html(directory / "report.html")
print(f"{report}\nThe full report is {directory / 'report.html'}")
