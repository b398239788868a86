"""Throughput in a vLLM server: a converted model beside its source, in tokens generated per second.

    python -m benchmarks.serving [--model HuggingFaceTB/SmolLM2-135M] [OPTIONS OF vllm serve]

Run it in the environment of `make test-vllm`. Both servers are up, and take turns.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial

import torch
from openai import OpenAI

from mhc_transformers import convert_checkpoint
from tools.servers import vllm_server

from .timing import describe_hardware, header, race, row

PROMPT, GENERATED = 64, 24


def complete(address: str, requests: int) -> None:
    prompts = torch.randint(100, 1000, (requests, PROMPT)).tolist()
    options = {"max_tokens": GENERATED, "temperature": 0, "extra_body": {"ignore_eos": True}}
    OpenAI(base_url=f"{address}/v1", api_key="none").completions.create(model="model", prompt=prompts, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args, options = parser.parse_known_args()
    on_gpu = torch.cuda.is_available()
    options += ["--served-model-name", "model", "--max-model-len", 256]
    options += ["--gpu-memory-utilization", 0.4] if on_gpu else ["--dtype", "float32", "--enforce-eager"]
    with tempfile.TemporaryDirectory() as converted, ExitStack() as stack:
        convert_checkpoint(args.model, converted)
        servers = {name: stack.enter_context(vllm_server(name, *options)) for name in (args.model, converted)}
        print(describe_hardware())
        header("Requests at once", "Source", "Converted", "Ratio")
        for requests in (1, 32, 256) if on_gpu else (1, 8):
            source, ours = race(
                {name: partial(complete, address, requests) for name, address in servers.items()}, 3
            ).values()
            row([requests, requests * GENERATED / source, requests * GENERATED / ours, source / ours])


if __name__ == "__main__":
    main()
