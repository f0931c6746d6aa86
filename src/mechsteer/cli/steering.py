"""Reading steered replies: steer."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

import mechsteer as ms
from mechsteer.cli.models import Loader
from mechsteer.cli.options import MaxNewTokens, Seed, Temperature, given
from mechsteer.cli.output import Printer
from mechsteer.cli.results import Listing
from mechsteer.cli.sources import SOURCES_HELP, Reader
from mechsteer.cli.stored import SteerFiles, Steering, combined
from mechsteer.errors import InputError
from mechsteer.prompts.prompt_set import PromptSet


def steer(
    steering: Steering,
    reader: Reader,
    loader: Loader,
    printer: Printer,
    texts: Annotated[list[str] | None, Argument(help="Prompts to reply to.", metavar="TEXTS")] = None,
    files: SteerFiles = None,
    sources: Annotated[list[str] | None, Option("--prompts", metavar="SOURCE", help=SOURCES_HELP)] = None,
    system: Annotated[str | None, Option(help="A system prompt for every reply.")] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Nucleus sampling.", show_default="1")] = None,
    seed: Seed = 0,
) -> None:
    """Print replies with all the given vectors applied at once, beside the unsteered reply."""
    prompts = PromptSet(texts or ()) + (reader.read(sources, seed) if sources else ())
    if not prompts or not files:
        raise InputError('Give a vector and a prompt, as in: steer -s vector.safetensors@0.5 "What is DNS?"')
    prompts = PromptSet(replace(prompt, system=system or prompt.system) for prompt in prompts)
    conditions = combined(steering.read(files))
    steers = next(iter(conditions.values()))
    model = loader.load(each.vector for each in steers)
    # The same vectors at strength 0, so that the baseline's prompts are encoded as the others are.
    idle = [replace(each, strength=0, op="add") for each in steers]
    decoding = given(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
    replies = {
        name: ms.ActivationSteerer(model, applied, chat=loader.chat).generate(prompts, **decoding)
        for name, applied in ({"baseline": idle} | conditions).items()
    }
    outcomes = {name: ms.judge_replies(written) for name, written in replies.items()}
    tables, rows = {}, []
    for number, prompt in enumerate(prompts):
        own = [{"condition": n, "outcome": outcomes[n][number], "reply": replies[n][number]} for n in replies]
        tables[f"{number + 1}. {prompt.text}"] = own
        rows += [{"prompt": prompt.text, **row} for row in own]
    printer.show(Listing("replies", tables, replies=rows))
