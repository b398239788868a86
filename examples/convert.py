"""Convert in memory and save: python examples/convert.py HuggingFaceTB/SmolLM2-135M out/converted"""

import sys

from transformers import AutoTokenizer

from mhc_transformers import convert

source, output = sys.argv[1:]
convert(source, hc_mult=4).save_pretrained(output)
AutoTokenizer.from_pretrained(source).save_pretrained(output)
