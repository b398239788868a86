"""The `mhc` command's arguments. Nothing heavy is imported until they are parsed."""

import argparse
import re
import sys
import traceback
from typing import Any

DESCRIPTION = "Give a model hyper-connections (mHC), fine-tune it, see what its streams do, and ship it."


def add_data_arguments(parser: argparse.ArgumentParser, several: dict[str, Any]) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=True,
        **several,
        help="files, directories or globs of text, JSON, CSV or Parquet; Hub data sets",
    )
    for role in ("text", "prompt", "completion", "messages"):
        group.add_argument(f"--{role}-column", metavar="NAME", help=f"the column to use as `{role}`")
    group.add_argument("--subset", help="of a Hub data set")
    group.add_argument("--split", help="a split, or all (default: train for training, and else a held-out one)")
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja file, or a model whose template to take")
    group.add_argument(
        "--max-length", type=int, metavar="N", help="tokens per window (default: 1024, or the model's limit)"
    )


def add_loading_arguments(parser: argparse.ArgumentParser, has_weights: bool) -> None:
    group = parser.add_argument_group("loading")
    if has_weights:
        group.add_argument(
            "--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved on a GPU, else float32"
        )
        group.add_argument("--quantize", choices=["4bit", "8bit"], help="quantize the backbone with bitsandbytes")
    group.add_argument("--hc-backend", choices=["auto", "triton", "torch"], default="auto")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as sdpa, eager or flash_attention_2")


def add_setting_arguments(parser: argparse.ArgumentParser) -> None:
    description = "Each setting of the kind is an option too, such as --hc-mult 2, --hc-mixing or --hc-single-pass."
    group = parser.add_argument_group("connections", description)
    group.add_argument("--hc-kind", default=argparse.SUPPRESS, metavar="NAME", help="default: mhc")
    group.add_argument(
        "--hc-help",
        nargs="?",
        const="mhc",
        action=PrintSettings,
        default=argparse.SUPPRESS,
        metavar="KIND",
        help="list its settings",
    )


class PrintSettings(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, kind: Any, option: Any = None) -> None:
        from .commands import build_settings_parser

        try:
            build_settings_parser(kind).print_help()
        except ValueError as error:
            parser.error(str(error))
        parser.exit()


def parse_count(text: str) -> int:
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def build_parser(model_first: bool = True) -> argparse.ArgumentParser:
    """An option may be repeated. After the model, which it can then not swallow, it also takes several values."""
    several: dict[str, Any] = {"nargs": "+" if model_first else 1, "action": "extend", "metavar": "NAME"}
    parser = argparse.ArgumentParser(prog="mhc", description=DESCRIPTION)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    convert = command("convert", "write a converted copy of a checkpoint")
    convert.add_argument("source", help="a directory or a Hub id")
    convert.add_argument("output", help="a new or empty directory")
    add_setting_arguments(convert)
    convert.add_argument(
        "--text-only", action="store_true", help="convert a multimodal checkpoint's text decoder alone"
    )
    convert.add_argument(
        "--stacks",
        choices=["text", "vision", "all"],
        help="the layers that get connections (default: text, if there are any)",
    )
    convert.add_argument("--revision", help="of a Hub id")

    finetune = command(
        "finetune",
        "fine-tune a plain or converted model",
        "Any field of TrainingArguments is an option too, such as --learning-rate 1e-4 or --max-steps 200. "
        "Repeat the command to resume an interrupted run.",
    )
    finetune.add_argument("model", help="a directory or a Hub id")
    finetune.add_argument("--method", choices=["lora", "full", "connections"], default="lora")
    finetune.add_argument("--packing", action="store_true", help="put short rows side by side, kept apart in attention")
    finetune.add_argument("--lora-rank", type=int, metavar="N", help="default: 8")
    finetune.add_argument("--lora-alpha", type=float, metavar="N", help="default: twice the rank")
    finetune.add_argument("--lora-targets", **several, help="such as q_proj v_proj (default: every linear layer)")

    pretrain = command(
        "pretrain",
        "train a model from scratch, to a budget of tokens or time",
        "Most fields of TrainingArguments are options too, such as --learning-rate 1e-3. "
        "Repeat the command to resume a run, and raise its budget to extend it.",
    )
    pretrain.add_argument("config", help="a directory or a Hub id with a config and a tokenizer; weights are not read")
    pretrain.add_argument("--max-tokens", type=parse_count, metavar="N", help="such as 2e9")
    pretrain.add_argument("--max-seconds", type=float, metavar="S", help="training time, in place of --max-tokens")
    pretrain.add_argument("--plain", action="store_true", help="train the baseline, with no connections")
    pretrain.add_argument("--compare", action="store_true", help="train both, and write a plot and a table")
    pretrain.add_argument("--embedding-std", type=float, metavar="X", help="default: 0.1, or by width if tied")
    pretrain.add_argument(
        "--connect-after", type=parse_count, default=0, metavar="N", help="tokens on the plain residual first"
    )
    add_setting_arguments(pretrain)

    study = command(
        "study",
        "tune several residual designs alike, and say which is worth its training time",
        "Most fields of TrainingArguments are options too, for every run. --learning-rate is the search's centre. "
        "Repeat the command to resume a study, to add arms or seeds, or to add a machine that shares the directory.",
    )
    study.add_argument(
        "config", nargs="+", help="directories or Hub ids with a config and a tokenizer, one for each size"
    )
    study.add_argument("--max-tokens", type=parse_count, required=True, metavar="N", help="of each run, such as 2e8")
    study.add_argument(
        "--arms",
        **{**several, "metavar": "ARM"},
        default=argparse.SUPPRESS,
        help="plain, a kind, or such as mhc:hc_mult=2,hc_mixing=identity; the first is the baseline"
        " (default: plain mhc)",
    )
    for option, text in (
        ("--seeds", "paired seeds for the verdict (default: 3)"),
        ("--max-trials", "the most tuning runs for each arm (default: 16)"),
        ("--workers", "runs at a time on this machine (default: one for each GPU, or one on a CPU)"),
    ):
        study.add_argument(option, type=int, default=argparse.SUPPRESS, metavar="N", help=text)
    study.add_argument(
        "--embedding-std", type=float, metavar="X", help="the centre of the search (default: pretrain's)"
    )
    study.add_argument("--dry-run", action="store_true", help="print the number of runs and their time, and stop")
    for trainer in (pretrain, study):
        trainer.add_argument(
            "--streaming",
            action=argparse.BooleanOptionalAction,
            help="tokenize only the data that training reaches (default: if its size is unknown or above 2 GiB)",
        )
    for trainer in (finetune, pretrain, study):
        trainer.add_argument("--output", required=True, metavar="DIR")
        trainer.add_argument("--eval-data", **several, help="held-out data (default: about 5%% of --data)")
        trainer.add_argument("--eval-split", help="of --eval-data (default: a held-out one), or else of --data")
        trainer.add_argument("--muon", action="store_true", help="Muon for matrices, AdamW for the rest")
    for trainer in (finetune, pretrain):
        trainer.add_argument("--hc-learning-rate", type=float, metavar="RATE", help="of the connections' bias")
        trainer.add_argument("--hc-weight-learning-rate", type=float, metavar="RATE", help="of the connections' weight")
        trainer.add_argument("--hc-scale-learning-rate", type=float, metavar="RATE", help="of the connections' scale")

    evaluate = command("eval", "measure loss and perplexity")
    evaluate.add_argument(
        "model", nargs="+", help="plain or converted models, or adapters; all are compared with the first"
    )

    inspect = command("inspect", "check what the streams are doing", "Exit status: 0 healthy, 1 findings, 2 an error.")
    inspect.add_argument("model", help="a model with mHC, or an adapter of one")
    inspect.add_argument("--html", metavar="FILE", help="write a self-contained report")

    merge = command("merge", "write an adapter and its base as one model")
    merge.add_argument("adapter", help="a directory or a Hub id")
    merge.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the base's, or float32 if that would round the adapter's updates away",
    )
    prune = command("prune", "write a model with fewer streams")
    prune.add_argument("--hc-mult", type=int, required=True, metavar="K", help="the streams to keep, 2 or more")
    export = command("export", "write a plain model of the source's family")
    for simpler in (prune, export):
        simpler.add_argument("model", help="a converted model, or an adapter of one")
        simpler.add_argument(
            "--max-loss-increase", type=float, default=argparse.SUPPRESS, metavar="X", help="default: 0.01"
        )

    for each in (merge, prune, export):
        each.add_argument("output", help="a new or empty directory")
    for each in (evaluate, inspect, merge, prune, export):
        each.add_argument("--base", help="where an adapter's base model now lies")
    for each in (evaluate, inspect, prune, export):
        each.add_argument("--batch-size", type=int, default=4, metavar="N")
    for each in (finetune, pretrain, study, evaluate, inspect, prune, export):
        each.add_argument("--json", action="store_true", help="print one JSON object")
        add_data_arguments(each, several)
    for each in (finetune, pretrain, study, evaluate, inspect):
        add_loading_arguments(each, has_weights=each not in (pretrain, study))
    return parser


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = build_parser(not any(argument.startswith("--") for argument in argv[1:2]))
    args, others = parser.parse_known_args(argv)
    if others and args.command not in ("convert", "finetune", "pretrain", "study"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        from .commands import parse_library_options, run_command

        library_options: dict[str, Any] = {}
        if others:  # again, now that it is known which words are these options' values
            library_options, remaining = parse_library_options(args, argv)
            args = parser.parse_args(remaining)
        status = run_command(vars(args) | library_options)
    except (ValueError, OSError, FloatingPointError, ImportError, NotImplementedError) as error:
        print(f"mhc {args.command}: error: {error}", file=sys.stderr)
        status = 2
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            advice = "Lower the batch size or --max-length, or try --gradient-checkpointing or --quantize."
            print(f"mhc {args.command}: error: There is not enough memory. {advice}", file=sys.stderr)
        elif str(error).startswith("hc_backend="):
            print(f"mhc {args.command}: error: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        status = 2  # Python's own 1 would read as findings
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
