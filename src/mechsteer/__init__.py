"""Activation traces, steering vectors and honest measurements for TransformerLens."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

# Names load on first use, so that the command line and the prompt readers start without torch.
_PUBLIC = {
    "errors": ["MechsteerError"],
    "stats": ["Estimate"],
    "prompts.prompt": ["Prompt"],
    "prompts.prompt_set": ["PromptSet"],
    "prompts.readers": ["load_prompts"],
    "prompts.public": ["fetch", "load_public"],
    "prompts.starter": ["starter_prompts", "starter_refusals"],
    "runtime.loading": ["load_model"],
    "traces.logger": ["ActivationLogger"],
    "traces.store": ["load_traces"],
    "traces.trace_set": ["TraceSet"],
    "vectors.building": ["build_category_vectors", "build_steering_vector"],
    "vectors.exchange.control_vectors": ["export_gguf"],
    "vectors.exchange.course": ["export_course"],
    "vectors.exchange.importing": ["import_vectors"],
    "vectors.gates": ["Monitor", "all_of", "any_of", "load_monitor"],
    "vectors.geometry": ["cosines", "orthogonalize"],
    "vectors.monitors": ["fit_monitor"],
    "vectors.sweep": ["LayerSweep", "load_sweep", "sweep_layers"],
    "vectors.vector": ["Steer", "SteeringVector", "load_vector"],
    "steering.check": ["check_model", "show_tokens"],
    "steering.scoring": ["score_prompts", "score_tokens"],
    "steering.steerer": ["ActivationSteerer"],
    "evaluation.attribution": ["attribute", "attribution_table"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.judge": ["judge_replies"],
    "evaluation.other_judges": ["HuggingFaceJudge", "substring_judge"],
    "evaluation.pairs": ["evaluate_pairs"],
    "evaluation.refusal_direction": ["build_refusal_vectors"],
    "evaluation.results": ["Evaluation", "load_evaluation"],
    "evaluation.search": ["Budget", "search_steering"],
    "defense.building": ["build_defense"],
    "defense.defense": ["Defense", "load_defense"],
    "defense.hardening": ["Hardening", "harden", "load_hardening"],
    "defense.red_team": ["red_team"],
    "defense.results": ["RedTeamResult", "load_red_team"],
    "report.page": ["write_report"],
    "report.plots": ["plot_attack", "plot_hardening", "plot_layers", "plot_projections", "plot_tradeoff"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)
__version__ = version("mechsteer")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mechsteer' has no attribute {name!r}")
    return getattr(import_module(f"mechsteer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
