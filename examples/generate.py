"""Generate from a converted model or its adapter: python examples/generate.py out/adapter "A class is" """

import sys

from transformers import pipeline

import mhc_transformers  # noqa: F401  (registers the Auto classes)

model, prompt = sys.argv[1:]
print(pipeline("text-generation", model)(prompt, max_new_tokens=30, do_sample=False)[0]["generated_text"])
