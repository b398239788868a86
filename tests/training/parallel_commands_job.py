"""The commands under tensor parallelism: alone under torchrun, or beside FSDP2 under `accelerate launch`."""

import json
import os
import sys
from pathlib import Path

from helpers import TEXT, run_with_interruption

from mhc_transformers import finetune, pretrain

directory, results = Path(sys.argv[1]), {}
shard_count = int(os.environ["WORLD_SIZE"]) // 2
common = {"eval_data": [TEXT[-150:]], "per_device_train_batch_size": 4 // shard_count, "per_device_eval_batch_size": 2}
common |= {"parallelism_config": {"tp_size": 2}} if shard_count == 1 else {}
for name, (command, start, options) in json.loads((directory / "jobs.json").read_text()).items():
    function = pretrain if command == "pretrain" else finetune
    results[name] = run_with_interruption(function, start, [TEXT[:2000]], directory / name, **common | options)["after"]
if os.environ["RANK"] == "0":
    (directory / "results.json").write_text(json.dumps(results))
