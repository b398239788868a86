"""The result of an inspection."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from ..checkpoints.output_directory import write_atomically
from .findings import iterate_findings

WORST = ("sinkhorn_error", "parted", "effective_streams")
GAINS = {"forward_gain": "row_sum", "backward_gain": "column_sum"}  # each with one sublayer's own gain
UNSUMMARIZED = ("tokens", "write_gate", *GAINS.values())
SUMMARY_LINES = {
    tuple(GAINS): "Gain: {forward_gain:.4f} forward, {backward_gain:.4f} backward.",
    (
        "parted",
        "effective_streams",
    ): "The streams part by up to {parted:.2%}; effectively there are {effective_streams:.3f}.",
    (
        "read_gate",
        "read_gate_spread",
    ): "The read gates average {read_gate:.3f}, and vary by {read_gate_spread:.3f} between channels.",
    (
        "effective_sources",
        "embedding_share",
    ): "A read effectively mixes {effective_sources:.2f} sources; the embedding has {embedding_share:.0%}.",
}
DEFAULT_MAX_LOSS_INCREASE = 0.01  # the rise in loss that `prune` and `export` accept by default


class Losses(NamedTuple):
    loss: float
    loss_with_one_stream: float | None  # None if the kind has no `compute_write_gate`
    loss_without_connections: float


def format_shares(key: str, shares: dict[str, float]) -> str:
    parts = ", ".join(f"{label} for {share:.0%}" for label, share in shares.items())
    return f"{key.removesuffix('_shares').replace('_', ' ').capitalize()}: {parts} of the tokens."


class Report:
    """`sublayers` holds each sublayer's measurements, `summary` the whole model's, and `findings` what is wrong.

    Args:
        commands: Those of "prune" and "export" that take the model.
        sample: For a kind with a `token_label`, the text and the label of each of the first tokens.
    """

    def __init__(
        self,
        sublayers: list[dict[str, Any]],
        model: str = "",
        data: str = "",
        finite: bool = True,
        losses: Losses | None = None,
        commands: Sequence[str] = ("prune", "export"),
        sample: Sequence[tuple[str, int]] = (),
    ) -> None:
        self.sublayers, self.model, self.data = sublayers, model, data
        self.losses, self.commands, self.sample = losses, commands, sample
        self.label_shares = {key: value for key, value in sublayers[0].items() if isinstance(value, dict)}
        self.findings = list(iterate_findings(sublayers, finite))
        self.healthy = not self.findings
        self.trained = bool(self.column("trained").any())
        self.tokens = sublayers[0]["tokens"]
        self.scalar_metrics = [key for key, value in sublayers[0].items() if type(value) is float]
        self.summary = {key: self.summarize_metric(key) for key in self.scalar_metrics if key not in UNSUMMARIZED}

    def summarize_metric(self, key: str) -> float:
        if key in GAINS:
            return float(numpy.max([self.column(name) for name in (key, GAINS[key]) if name in self.scalar_metrics]))
        return float(self.column(key).max() if key in WORST else self.column(key).mean())

    def has_metrics(self, *keys: str) -> bool:
        return all(key in self.sublayers[0] for key in keys)

    def column(self, key: str) -> numpy.ndarray:
        """One measurement of every sublayer."""
        return numpy.array([sublayer[key] for sublayer in self.sublayers])

    @property
    def status(self) -> str:
        return "unhealthy" if self.findings else "healthy" if self.trained else "untrained"

    @property
    def worth(self) -> str:
        """Whether the connections earn their cost, and what could go for free. Empty if that wasn't measured."""
        if self.losses is None or not self.trained or not numpy.isfinite([loss or 0 for loss in self.losses]).all():
            return ""
        loss, one_stream_loss, plain_loss = self.losses
        is_one_stream_free = one_stream_loss is not None and one_stream_loss - loss <= DEFAULT_MAX_LOSS_INCREASE
        pruning = "should be free" if is_one_stream_free else "is unlikely to be free"
        if plain_loss - loss <= DEFAULT_MAX_LOSS_INCREASE:
            verdict, exporting = "The connections don't earn their cost here.", "should be free"
        elif is_one_stream_free:
            verdict, exporting = (
                "The gates help, but the extra streams don't.",
                "may be free, since it keeps each gate's mean",
            )
        else:
            verdict = f"The model depends on its {'connections' if one_stream_loss is None else 'streams'}."
            exporting = "is unlikely to be free"
        advice = {"prune": pruning, "export": exporting}
        return " ".join([verdict, *(f"`mhc {command}` {advice[command]}." for command in self.commands)])

    @property
    def verdict(self) -> str:
        return {
            "unhealthy": f"Not healthy: {len(self.findings)} finding{'s' * (len(self.findings) > 1)}.",
            "healthy": "Nothing is broken.",
            "untrained": "Untrained, not broken: the connections are as conversion left them."
            + " `mhc export` is free." * ("export" in self.commands),
        }[self.status]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, with None for what is not finite."""
        fields = {"healthy": self.healthy, "status": self.status, "findings": [f._asdict() for f in self.findings]}
        fields |= dict.fromkeys(Losses._fields) if self.losses is None else self.losses._asdict()
        fields |= self.summary | self.label_shares | {"tokens": self.tokens, "sublayers": self.sublayers}
        return json.loads(json.dumps(fields), parse_constant=lambda _: None)

    def write_html(self, path: str | os.PathLike) -> None:
        from .page import render_page, require_writable

        require_writable(Path(path))
        write_atomically(Path(path).resolve(), render_page(self).encode())

    def __str__(self) -> str:
        labels = ("as it is", "with one stream", "without connections")
        losses = [
            f"{loss:.4f} {label}" for loss, label in zip(self.losses or (), labels, strict=False) if loss is not None
        ]
        lines = [
            *filter(None, [losses and f"Loss: {', '.join(losses)}.", self.worth]),
            self.verdict,
            *(f"- {finding.message}\n  {finding.remedy}" for finding in self.findings),
            *(line.format(**self.summary) for keys, line in SUMMARY_LINES.items() if self.has_metrics(*keys)),
            *(format_shares(key, shares) for key, shares in self.label_shares.items()),
            f"Measured on {self.tokens} tokens and {len(self.sublayers)} sublayers.",
        ]
        return "\n".join(map(str, lines))
