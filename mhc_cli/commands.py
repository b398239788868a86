"""What each `mhc` command runs and prints. Results go to standard output, and all else to standard error."""

import argparse
import dataclasses
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    fields: dict[str, Any]  # for --json
    text: str
    status: int = 0


def run_command(options: dict[str, Any]) -> int:
    command, as_json = options.pop("command"), options.pop("json", False)
    if "data" in options:
        from mhc_transformers.data.layouts import Data
        from mhc_transformers.data.sources import Files

        columns = {field.name: options.pop(field.name) for field in dataclasses.fields(Data)[1:]}
        options["data"] = Data(Files(options["data"]), **columns)
    if options.get("batch_size", 1) < 1:
        raise ValueError("--batch-size must be at least 1.")
    with redirect_stdout(sys.stderr):
        outcome = COMMANDS[command](**options)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(outcome.fields) if as_json else outcome.text)
    return outcome.status


class StoreIntegers(argparse.Action):
    """Takes integers that are separated by spaces or commas."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
        try:
            setattr(namespace, self.dest, [int(item) for item in " ".join(values).replace(",", " ").split()])
        except ValueError:
            parser.error(f"{option} takes integers, not {' '.join(values)!r}")


def build_settings_parser(kind: str) -> argparse.ArgumentParser:
    """Return a parser with an option for each saved setting of `kind`. The settings check the values."""
    from mhc_transformers.connections import get_connection_class

    parser = argparse.ArgumentParser("mhc", argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    for field in dataclasses.fields(get_connection_class(kind).config_class):
        if field.metadata["is_saved"] and field.name != "hc_kind":
            choices, bounds = field.metadata["choices"], field.metadata["bounds"]
            values = ", ".join(map(str, choices)) if choices else " to ".join(map(str, bounds or ()))
            details = "; ".join(filter(None, [values, f"default: {field.default}" * (field.default != ())]))
            text = f"{field.metadata['help']}{f' ({details})' * bool(details)}".replace("%", "%%")
            parsing: Any = {"type": type(field.default)}
            if isinstance(field.default, bool):
                parsing = {"action": argparse.BooleanOptionalAction}
            elif isinstance(field.default, tuple):
                parsing = {"nargs": "+", "action": StoreIntegers, "metavar": "N"}
            parser.add_argument(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **parsing)
    return parser


def parse_sizes(text: str) -> dict[str, int]:
    """Parse a list such as tp_size=8,dp_shard_size=2."""
    return {name.strip(): int(size) for name, size in (item.split("=") for item in text.split(","))}


def build_training_parser() -> argparse.ArgumentParser:
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(TrainingArguments, prog="mhc", usage=argparse.SUPPRESS, allow_abbrev=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        if action.dest == "parallelism_config":
            action.type = parse_sizes
    return parser


def parse_library_options(args: argparse.Namespace, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings and the fields of TrainingArguments that `arguments` set, and the remaining arguments."""
    from mhc_transformers.connections.config import DEFAULT_KIND

    parsers = [] if args.command == "convert" else [build_training_parser()]
    if args.command != "finetune":
        # `pretrain` keeps the kind of a converted config.
        saved = Path(args.config if args.command == "pretrain" else "", "config.json")
        has_saved_kind = args.command == "pretrain" and saved.is_file() and b'"hc_kind"' in saved.read_bytes()
        kind = json.loads(saved.read_bytes())["hc_kind"] if has_saved_kind else DEFAULT_KIND
        parsers.append(build_settings_parser(getattr(args, "hc_kind", kind)))
    options: dict[str, Any] = {}
    for parser in parsers:
        namespace, arguments = parser.parse_known_args(arguments)
        options |= vars(namespace)
    return options, arguments


def format_scores(scores: dict[str, float]) -> str:
    return "loss {loss:.4f} ± {standard_error:.4f}, perplexity {perplexity:.2f}, on {tokens} tokens".format(**scores)


def run_convert(source: str, output: str, **options: Any) -> CommandResult:
    from mhc_transformers.conversion import convert_checkpoint

    convert_checkpoint(source, output, **options)
    return CommandResult({}, f"Wrote {output}. It gives the outputs of {source} until it is fine-tuned.")


def pop_eval_data(options: dict[str, Any]) -> Any:
    from mhc_transformers.data.sources import Files

    sources, split = options.pop("eval_data"), options.pop("eval_split")
    if not sources and not split:
        return None
    return dataclasses.replace(options["data"], source=Files(sources or options["data"].source), split=split)


def format_training_result(results: dict[str, Any], output: str) -> CommandResult:
    lines = [f"Held out, {when}: {format_scores(results[when])}" for when in ("before", "after")]
    return CommandResult(results, "\n".join([*lines, f"Wrote {output}."]))


def run_finetune(lora_targets: Any, **options: Any) -> CommandResult:
    from mhc_transformers.training.finetune import finetune

    held_out, targets = pop_eval_data(options), [name for names in lora_targets or () for name in names.split(",")]
    return format_training_result(finetune(eval_data=held_out, lora_targets=targets, **options), options["output"])


def run_pretrain(**options: Any) -> CommandResult:
    from mhc_transformers.training.comparison import format_table
    from mhc_transformers.training.pretrain import pretrain

    held_out, output = pop_eval_data(options), options["output"]
    results = pretrain(eval_data=held_out, **options)
    if not options["compare"]:
        return format_training_result(results, output)
    return CommandResult(
        results, f"{format_table(results['comparison'])}\nWrote {output}: mhc, plain, comparison.md and comparison.png."
    )


def run_study(**options: Any) -> CommandResult:
    from mhc_transformers.study import command
    from mhc_transformers.study.tables import format_markdown

    study = command.run_study(eval_data=pop_eval_data(options), **options)
    if options["dry_run"]:
        return CommandResult(study, command.format_estimate(study))
    return CommandResult(
        study, f"{format_markdown(study)}\n\nWrote {options['output']}: study.html, study.md and study.json."
    )


def run_eval(model: list[str], **options: Any) -> CommandResult:
    from mhc_transformers.training.evaluation import evaluate_model

    scores = evaluate_model(model, **options)
    lines = [f"{model[0]}: {format_scores(scores)}"]
    for name, other in zip(model[1:], scores.get("others", ()), strict=True):
        difference = "{loss_difference:+.4f} ± {difference_standard_error:.4f}".format(**other)
        lines.append(f"{name}: {format_scores(other)}; against the first, {difference}")
    return CommandResult(scores, "\n".join(lines))


def run_inspect(model: str, html: str | None, **options: Any) -> CommandResult:
    from mhc_transformers.diagnostics.inspection import inspect_model
    from mhc_transformers.diagnostics.page import require_writable

    if html:
        require_writable(Path(html))
    report = inspect_model(model, **options)
    if html and os.environ.get("RANK", "0") == "0":
        report.write_html(html)
    return CommandResult(report.to_dict(), str(report), 0 if report.healthy else 1)


def run_merge(adapter: str, output: str, **options: Any) -> CommandResult:
    from mhc_transformers.serving.merging import merge

    merge(adapter, output, **options)
    return CommandResult({}, f"Wrote {output}.")


def format_reduction_result(losses: dict[str, float], output: str) -> CommandResult:
    return CommandResult(
        losses,
        "Loss on the data: {loss_before:.4f} before, {loss_after:.4f} after.".format(**losses) + f"\nWrote {output}.",
    )


def run_prune(**options: Any) -> CommandResult:
    from mhc_transformers.serving.pruning import prune

    return format_reduction_result(prune(**options), options["output"])


def run_export(**options: Any) -> CommandResult:
    from mhc_transformers.serving.exporting import export

    return format_reduction_result(export(**options), options["output"])


COMMANDS: dict[str, Any] = {
    function.__name__.removeprefix("run_"): function
    for function in (
        run_convert,
        run_finetune,
        run_pretrain,
        run_study,
        run_eval,
        run_inspect,
        run_merge,
        run_prune,
        run_export,
    )
}
