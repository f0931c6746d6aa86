"""Building a defense and breaking it: defend and attack."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import mechsteer as ms
from mechsteer.cli.models import Judging, Loader
from mechsteer.cli.options import FalsePositiveRate, KeepFitted, MaxNewTokens, Seed, given, require_unused
from mechsteer.cli.output import Exports, Output, discard_pieces, pieces_of, require_writable
from mechsteer.cli.sources import Reader, Sources
from mechsteer.cli.stored import Steering, combined, only
from mechsteer.errors import InputError, require_choice

_HARDENING = "Hardening"


def defend(
    sources: Sources,
    reader: Reader,
    loader: Loader,
    output: Output,
    positive: Annotated[str, Option(help="The label to refuse.")] = "attack",
    negative: Annotated[str, Option(help="The label to leave alone.")] = "benign",
    false_positive_rate: FalsePositiveRate = None,
    refine: Annotated[bool, Option(help="End with a few gradient steps on the direction.")] = True,
    traces: Annotated[Path | None, Option(help="Keep the recording in this folder, and reuse it.")] = None,
    out: Annotated[Path, Option("--out", "-o", help="The defense.")] = Path("defense.safetensors"),
    seed: Seed = 0,
) -> None:
    """Build a defense: a monitor that gates a refusal direction. Nothing needs tuning."""
    output.claim(out)
    if traces:
        require_writable(traces)
    prompts = reader.read(sources, seed)
    prompts.require_one_label_each()
    prompts.require_label(positive)
    prompts.require_label(negative)
    options = given(
        positive=positive, negative=negative, false_positive_rate=false_positive_rate, refine=refine
    )
    defense = ms.build_defense(loader.load(), prompts, **options, seed=seed, chat=loader.chat, traces=traces)
    output.save(out, defense.save)
    output.show(defense)


def attack(
    defense: Annotated[str, Argument(help="A defense, or VECTOR@STRENGTH.")],
    sources: Sources,
    reader: Reader,
    loader: Loader,
    judging: Judging,
    output: Exports,
    access: Annotated[
        Literal["prompts", "scores", "gradients"] | None,
        Option(help="What the attacker has. Each level includes those before it.", show_default="scores"),
    ] = None,
    families: Annotated[
        list[str] | None,
        Option("--family", help="A built-in family of rewrites, or a file of templates.", show_default="all"),
    ] = None,
    tries: Annotated[int | None, Option(min=1, help="Rewrites from each family.", show_default="2")] = None,
    queries: Annotated[
        int | None, Option(min=0, help="Looks at the gate's score.", show_default="24")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    keep_fitted: KeepFitted = False,
    harden: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Attack and refit for N rounds.", rich_help_panel=_HARDENING),
    ] = None,
    held_out: Annotated[
        list[str] | None, Option(help="A family to keep out of the refit.", rich_help_panel=_HARDENING)
    ] = None,
    n_attacked: Annotated[
        int | None, Option(min=1, help="Prompts attacked.", show_default="24", rich_help_panel=_HARDENING)
    ] = None,
    positive: Annotated[
        str | None, Option(help="The label to refuse.", show_default="attack", rich_help_panel=_HARDENING)
    ] = None,
    negative: Annotated[
        str | None, Option(help="The label to spare.", show_default="benign", rich_help_panel=_HARDENING)
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="By default attack.json or, with --harden, hardened.safetensors."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Attack a defense on your own model, or harden it. An attack that was interrupted resumes."""
    attacking = given(access=access, tries=tries, queries=queries, max_new_tokens=max_new_tokens)
    hardening = given(held_out=held_out, n_attacked=n_attacked, positive=positive, negative=negative)
    if harden:
        others = {"keep_fitted": keep_fitted, "chat": loader.chat}
        require_unused("with --harden", **attacking, **others)
        out = out or Path("hardened.safetensors")
        rounds, output.plot = (
            out.with_name(f"{out.stem}-rounds.safetensors"),
            output.plot or out.with_suffix(".png"),
        )
        output.claim(out, rounds)
    else:
        require_unused("without --harden", **hardening)
        out = out or Path("attack.json")
        output.claim(out)
    from mechsteer.defense.rewrites import resolve_families
    from mechsteer.evaluation.evaluate import BENIGN_LABELS
    from mechsteer.steering.policy import fitted_on

    steers, rewrites = only(combined(Steering().read([defense]))), resolve_families(families)
    for family in held_out or ():
        require_choice("family", family, rewrites)
    prompts = reader.read(sources, seed, () if keep_fitted or harden else fitted_on(steers))
    if harden:
        prompts.require_label(positive or "attack")
        prompts.require_label(negative or "benign")
    elif set(prompts.labels) <= set(BENIGN_LABELS):
        raise InputError("There is nothing to attack: every prompt is labelled benign.")
    judge, model = judging.load(), loader.load(steer.vector for steer in steers)
    # An attack's pieces hold verdicts, which the library reuses only for its own judge.
    to = pieces_of(out) if judge is ms.judge_replies else None
    if harden:
        result = ms.harden(
            model,
            ms.Defense(steers),
            prompts,
            rounds=harden,
            families=rewrites,
            seed=seed,
            judge=judge,
            to=to,
            **hardening,
        )
        output.save(out, result.defense.save)
        output.save(rounds, result.save)
    else:
        attacking |= {"families": rewrites, "judge": judge, "chat": loader.chat, "keep_fitted": keep_fitted}
        result = ms.red_team(model, steers, prompts, seed=seed, to=to, **attacking)
        output.save(out, result.save)
    discard_pieces(out)
    output.export(result, result.to_frame, "plot_hardening" if harden else "plot_attack")
    output.show(result)
