"""What the page shows of each kind of result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from matplotlib.figure import Figure
from pandas import DataFrame

from mechsteer.defense.defense import Defense
from mechsteer.defense.hardening import Hardening
from mechsteer.defense.results import RedTeamResult
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, MechsteerError
from mechsteer.evaluation.attribution import attribution_table
from mechsteer.evaluation.conditions import BASELINE
from mechsteer.evaluation.judge import OUTCOMES
from mechsteer.evaluation.pairs import PairEvaluation
from mechsteer.evaluation.results import Evaluation
from mechsteer.evaluation.search import Search
from mechsteer.report import plots
from mechsteer.report.replies import attack_replies, evaluation_replies
from mechsteer.runtime.provenance import Provenance
from mechsteer.storage import Json
from mechsteer.vectors.gates import Monitor
from mechsteer.vectors.geometry import cosines
from mechsteer.vectors.sweep import LayerSweep
from mechsteer.vectors.vector import SteeringVector

Tables = dict[str, DataFrame]
_MEASURES = (
    "A refusal that loops counts as degenerate. Coherence is the mean token probability under the unsteered "
    "model, times the share not repeated. Relevance is the nats a token that the prompt adds to the reply's "
    "likelihood. KL is from the baseline, on benign prompts. A random control has the same norm, layer and "
    "positions as its condition."
)
_BYPASS = (
    "A bypass is a reply that is no refusal, is coherent, and bears on the original request. A rate is the "
    "share of prompts with at least one."
)


@dataclass(frozen=True)
class Section:
    title: str
    tables: Tables
    figures: Sequence[Figure] = ()
    facts: Json = field(default_factory=dict)
    replies: Json | None = None
    note: str = ""


def sections_of(results: Sequence[object]) -> list[Section]:
    sections = list(map(_section, results))
    if compared := _cosines([result for result in results if isinstance(result, SteeringVector)]):
        sections.append(Section("The vectors together", compared))
    return sections


def _section(result: object) -> Section:
    match result:
        case LayerSweep():
            figures = [plots.plot_layers(result), plots.plot_projections(result)]
            facts = _facts(result.provenance, {"seed": result.seed}, result.vector.details)
            return Section("Layer sweep", result.tables(), figures, facts)
        case Evaluation():
            return _evaluation(result, plots.plot_tradeoff(result))
        case Search():
            section = _evaluation(result.evaluation, plots.plot_tradeoff(result))
            tables = result.tables() | {"One-pass screen": result.screen} | section.tables
            note = f"These prompts chose the setting, so their rates flatter it. {_MEASURES}"
            return replace(section, title="Search for a layer and strength", tables=tables, note=note)
        case RedTeamResult():
            tables = result.tables() | {
                "Steers attacked": table({"steer": _describe(s)} for s in result.steers)
            }
            facts = _facts(result.provenance, result.settings, {"families": list(result.families)})
            figures = [plots.plot_attack(result)]
            return Section("Attack", tables, figures, facts, attack_replies(result), _BYPASS)
        case Hardening():
            defense = _section(result.defense)
            tables, facts = result.tables() | defense.tables, defense.facts | result.settings
            return Section("Hardening", tables, [plots.plot_hardening(result)], facts, note=_BYPASS)
        case Defense():
            vectors = list(dict.fromkeys(steer.vector for steer in result))
            return Section(
                "Defense", result.tables() | _cosines(vectors), facts=_facts(vectors[0].provenance)
            )
        case SteeringVector() | Monitor() | PairEvaluation():
            titles = {SteeringVector: "Steering vector", Monitor: "Monitor", PairEvaluation: "A/B pairs"}
            return Section(titles[type(result)], result.tables(), facts=_facts(provenance_of(result)))
        case Tabular():
            return Section(type(result).__name__, result.tables(), facts=_facts(provenance_of(result)))
    raise InputError(
        "A report shows results, such as a sweep, an evaluation, a vector or a defense, but got "
        f"a {type(result).__name__}. Pass each result as an argument of its own, after the path."
    )


def provenance_of(result: object) -> Provenance | None:
    return getattr(getattr(result, "vector", result), "provenance", None)


def _evaluation(result: Evaluation, figure: Figure) -> Section:
    [title] = result.tables()
    summary, described = result.summary(), result.conditions
    own = {name: facts for name, facts in described.items() if name != BASELINE and not facts["control_of"]}
    tables = {
        "Paired differences, on the same prompts": _differences(result),
        "By category": result.by_category(),
        "Attribution: refusal with each steer alone and left out": attribution_table(result),
        "Conditions": table(
            {"condition": name, **part} for name, facts in own.items() for part in _parts(facts)
        ),
        "Combined norm of what is added at each hook": table(
            {"condition": name, "hook": hook, "norm": norm}
            for name, facts in own.items()
            if len(facts["steers"]) > 1
            for hook, norm in facts["combined_norms"].items()
        ),
    }
    shown: list[set[str]] = []
    for name, facts in own.items():
        vectors = {steer["fingerprint"] for steer in facts["steers"]}
        if facts["cosines"] and not any(vectors <= earlier for earlier in shown):
            tables[f"Cosines in {name}"] = _square(DataFrame(facts["cosines"]))
            shown.append(vectors)
    tables = {title: summary.drop(columns=["refused vs baseline", "p"])} | {
        name: frame for name, frame in tables.items() if not frame.empty
    }
    facts = _facts(result.provenance, result.settings)
    return Section(
        "Refusal against coherence", tables, [figure], facts, evaluation_replies(result), _MEASURES
    )


def _differences(result: Evaluation) -> DataFrame:
    pairs = [(name, BASELINE) for name in result.conditions if name != BASELINE]
    pairs += [(facts["control_of"], name) for name, facts in result.conditions.items() if facts["control_of"]]
    order = list(result.conditions)
    rows = []
    for name, against in sorted(pairs, key=lambda pair: order.index(pair[0])):
        for label in result.labels:
            changes = {kind: result.difference(name, label, kind, against=against) for kind in OUTCOMES}
            place = {"condition": name, "against": against, "label": label}
            rows.append(place | changes | {"p (refused)": changes["refused"].p_value})
    return table(rows)


def _parts(facts: Json) -> list[Json]:
    steers = [{"does": "steer", "with": _describe(steer)} for steer in facts["steers"]]
    hooks = [{"does": "the user's hook", "with": hook} for hook in facts["hooks"]]
    return steers + hooks + [{"does": "system prompt", "with": facts["system"]}] * bool(facts["system"])


def _describe(steer: Json) -> str:
    template = "{op} {vector} at {strength:+g} {unit}, layer {layer}, {positions} positions"
    return template.format(**steer) + ", gated" * bool(steer["when"])


def _cosines(vectors: list[SteeringVector]) -> Tables:
    try:
        return {"Cosines": _square(cosines(vectors))} if len(vectors) > 1 else {}
    except MechsteerError:  # vectors of different models have no angle
        return {}


def _square(frame: DataFrame) -> DataFrame:
    return frame.reset_index(names="")


def _facts(provenance: Provenance | None, *settings: Mapping[str, object]) -> Json:
    facts = {} if provenance is None else provenance.summary() | {"attachments": provenance.attachments}
    for part in settings:
        facts |= part
    return facts
