"""The model that a verb runs, and the judge of its replies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Option

import mechsteer as ms
from mechsteer.cli.options import require_unused
from mechsteer.cli.output import say

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PANEL = "Model"
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(help="By default float32 on a CPU, and the checkpoint's own on a GPU.", rich_help_panel=_PANEL),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps or auto.", rich_help_panel=_PANEL)]
Chat = Annotated[
    bool | None,
    Option(
        "--chat/--raw",
        help="By default as the vectors were recorded, else the chat template if there is one.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass
class Loader:
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            help=f"A hub name or folder. By default the one that the input names, else {DEFAULT_MODEL}.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    dtype: Dtype = None
    device: Device = None
    chat: Chat = None

    def load(self, stored: Iterable[Any] = ()) -> Any:
        """`stored` are vectors or traces, which know their model."""
        named = (thing.provenance.model for thing in stored if thing.provenance)
        name = self.model or next(named, DEFAULT_MODEL)
        say(f"Loading {name}")
        hide_loading_bars()
        return ms.load_model(name, dtype=self.dtype, device=self.device)


@dataclass
class Judging:
    judge: Annotated[
        str, Option(help="builtin, substring, or a Hugging Face model.", rich_help_panel="Judge")
    ] = "builtin"
    refusal_labels: Annotated[
        list[str] | None,
        Option("--refusal-label", help="A classifier's class that means refusal.", rich_help_panel="Judge"),
    ] = None

    def load(self) -> Any:
        if self.judge in ("builtin", "substring"):
            require_unused(f"to the {self.judge} judge", refusal_label=self.refusal_labels)
            return ms.judge_replies if self.judge == "builtin" else ms.substring_judge
        hide_loading_bars()
        return ms.HuggingFaceJudge(self.judge, refusal_labels=self.refusal_labels)


def hide_loading_bars() -> None:
    """A download can take long, so its bar stays."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()  # the hub's too
        enable_progress_bars()
