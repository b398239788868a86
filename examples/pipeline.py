"""Pipeline parallelism, alone or with FSDP2. Each process reads, trains and saves only its own stages.

torchrun --nproc-per-node 2 examples/pipeline.py out/converted out/pipelined --schedule DualPipeV
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_module
from safetensors.torch import save_file
from torch import Tensor, distributed, nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import HyperConnection, parameter_groups, pipeline_stages


def local(t: Tensor) -> Tensor:
    return t.to_local() if hasattr(t, "to_local") else t


class Pipeline:
    """This process's share. Stages lie along the mesh's first axis, and FSDP2 shards them along its second."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        ranks = distributed.get_world_size() // args.shards
        mesh = distributed.init_device_mesh(device.type, (ranks, args.shards), mesh_dim_names=("stages", "shards"))
        rank, self.shard = mesh.get_coordinate()
        count = 2 * ranks if args.schedule == "DualPipeV" else ranks
        self.mine = sorted({rank, count - 1 - rank}) if args.schedule == "DualPipeV" else [rank]
        self.args, self.tokens = args, 1
        self.stages = self.load(count, device)
        self.ends, _ = distributed.new_subgroups_by_enumeration(mesh.mesh[sorted({0, ranks - 1})].T.tolist())
        self.ends = self.ends if len(self.mine) == 1 else None  # under DualPipeV one process has both
        for stage in self.stages if args.shards > 1 else ():
            layers = [module for module in stage.modules() if hasattr(module, "attn_hc")]
            for module in (*(m for m in stage.modules() if isinstance(m, HyperConnection)), *layers, stage):
                # A schedule that splits the backward looks for the gathered parameters, and skips any that are not.
                fully_shard(module, mesh=mesh["shards"], reshard_after_forward=False)
        placed = [
            pipelining.PipelineStage(stage, index, count, device, group=mesh.get_group("stages"))
            for index, stage in zip(self.mine, self.stages, strict=True)
        ]
        schedule = getattr(pipelining, f"Schedule{args.schedule}")
        self.schedule = schedule(
            placed if len(placed) > 1 else placed[0], args.microbatches, self.loss, scale_grads=False
        )

    def load(self, count: int, device: torch.device) -> nn.ModuleList:
        with init_empty_weights():
            empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.args.model))
        empty.tie_weights()
        stages = pipeline_stages(empty, count)
        wanted = {parameter for index in self.mine for parameter in stages[index].parameters()}
        places = {name: device if p in wanted else "meta" for name, p in empty.named_parameters(remove_duplicate=False)}
        places |= {name: device for name, _ in empty.named_buffers()}
        options = {
            "device_map": places,
            "dtype": torch.float32,
            "use_kernels": False,
            "hc_backend": self.args.hc_backend,
        }
        self.model = remove_hook_from_module(AutoModelForCausalLM.from_pretrained(self.args.model, **options), True)
        self.model.tie_weights()
        if self.args.checkpointing:
            self.model.gradient_checkpointing_enable()
        stages = pipeline_stages(self.model.train(), count)
        if stages[-1].tied:  # a parameter of its own, also where one process has both ends
            stages[-1].lm_head.weight = nn.Parameter(stages[-1].lm_head.weight.detach().clone())
        return nn.ModuleList(stages[index] for index in self.mine).to(device)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A sum over the whole batch's count, so that microbatches may have uneven labels. FSDP2 takes a mean."""
        total = nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="sum"
        )
        return total * self.args.shards / self.tokens

    def backward(self, ids: Tensor, labels: Tensor, attention_mask: Tensor) -> float:
        """Every process is given the whole batch. Returns its loss."""
        self.tokens, losses = int((labels[:, 1:] != -100).sum()), []
        ids, labels, mask = (t.chunk(self.args.shards)[self.shard] for t in (ids, labels, attention_mask))
        inputs = [ids] if self.stages[0].is_first else []
        targets = {"target": labels, "losses": losses} if self.stages[-1].is_last else {}
        self.schedule.step(*inputs, **targets, attention_mask=mask, return_outputs=False)
        if tied := [local(stage.get_parameter(stage.tied).grad) for stage in self.stages if stage.tied]:
            total = sum(tied)
            if self.ends is not None:
                distributed.all_reduce(total, group=self.ends)
            for grad in tied:
                grad.copy_(total)
        loss = sum(losses, ids.new_zeros((), dtype=torch.float32)).detach()
        distributed.all_reduce(loss)
        return loss.item() / self.args.shards

    def save(self, directory: Path) -> None:
        """An ordinary checkpoint, with a file for each stage."""
        directory.mkdir(parents=True, exist_ok=True)
        files: list = [{}] * distributed.get_world_size()
        own = {}
        for index, stage in zip(self.mine, self.stages, strict=True):
            state = {name: t for name, t in stage.state_dict().items() if name != stage.tied or stage.is_first}
            state = {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).cpu() for name, t in state.items()}
            own |= dict.fromkeys(state, name := f"model-{index:05d}.safetensors")
            if self.shard == 0:
                save_file(state, directory / name, {"format": "pt"})
        distributed.all_gather_object(files, own)
        if distributed.get_rank() == 0:
            index = {"metadata": {}, "weight_map": {key: name for part in files for key, name in part.items()}}
            (directory / "model.safetensors.index.json").write_text(json.dumps(index))
            for part in (
                AutoTokenizer.from_pretrained(self.args.model),
                self.model.generation_config,
                self.model.config,
            ):
                part.save_pretrained(directory)


def start() -> tuple[argparse.Namespace, torch.device]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--schedule", choices=["1F1B", "DualPipeV"], default="1F1B")
    parser.add_argument("--shards", type=int, default=1, help="processes that share each stage through FSDP2")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--hc-backend", default="auto")
    args = parser.parse_args()
    if args.output.exists() and any(args.output.iterdir()):
        parser.error(f"{args.output} is not empty")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    distributed.init_process_group(device_id=device if device.type == "cuda" else None)
    return args, device


def main() -> None:
    args, device = start()
    pipeline = Pipeline(args, device)
    optimizer = torch.optim.AdamW(parameter_groups(pipeline.stages, learning_rate=1e-4))
    text = AutoTokenizer.from_pretrained(args.model)(topics["specialnames"], return_tensors="pt", verbose=False)
    batches = text.input_ids[0].to(device).unfold(0, 32, 32).split(args.microbatches * args.shards)
    for step, ids in enumerate(batches[: args.steps]):
        loss = pipeline.backward(ids, ids, torch.ones_like(ids))
        optimizer.step()
        optimizer.zero_grad()
        if distributed.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
    pipeline.save(args.output)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
