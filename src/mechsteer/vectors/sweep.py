"""Which layer separates two classes, and whether that holds on prompts that chose nothing."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mechsteer import stats, storage
from mechsteer.display import Tabular, table
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.rows import layer_of
from mechsteer.stats import Estimate
from mechsteer.storage import Json, PathLike
from mechsteer.traces.trace_set import TraceSet
from mechsteer.vectors.baselines import surface_baselines
from mechsteer.vectors.directions import Contrast, project
from mechsteer.vectors.holdout import candidate_columns, fit_candidates, split_contrast
from mechsteer.vectors.vector import SteeringVector

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class LayerSweep(Tabular):
    """`vectors[layer, pooling]` were fitted on the training split. `projections` are of the test split."""

    positive: str
    negative: str
    seed: int
    best_layer: int
    best_pooling: str
    test_auc: Estimate
    baselines: dict[str, Estimate]
    layer_rows: list[Json]
    category_rows: list[Json]
    projections: dict[str, list[float]]
    vectors: dict[tuple[int, str], SteeringVector]
    provenance: Provenance

    @property
    def vector(self) -> SteeringVector:
        return self.vectors[self.best_layer, self.best_pooling]

    @property
    def by_layer(self) -> DataFrame:
        """Validation AUC and effect size for each layer and pooling."""
        return table(self.layer_rows)

    @property
    def by_category(self) -> DataFrame:
        """Test AUC of each category against the whole of the other class."""
        return table(self.category_rows)

    def tables(self) -> dict[str, DataFrame]:
        best = {f"layer {self.best_layer}, {self.best_pooling}": self.test_auc, **self.baselines}
        layers: dict[int, Json] = {}
        for row in self.layer_rows:
            cells = {f"{row['pooling']} AUC": row["auc"], f"{row['pooling']} effect": row["effect_size"]}
            layers.setdefault(row["layer"], {"layer": row["layer"]}).update(cells)
        tables = {
            f"{self.positive} against {self.negative}: validation, by layer": table(layers.values()),
            "Test": table({"scorer": name, "AUC": area, "n": area.n} for name, area in best.items()),
        }
        return tables | ({"Test, by category": self.by_category} if self.category_rows else {})

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        shared: Json = {"provenance": None, "fitted_on": []}  # the same for every vector, so stored once
        tree = {
            **stats.encode_estimates(vars(self)),
            "vectors": [vector.to_tree() | shared for vector in self.vectors.values()],
            "provenance": self.provenance.to_json(),
            "fitted_on": sorted(self.vector.fitted_on),
        }
        return storage.write_tree(path, "sweep", tree, overwrite=overwrite)


def load_sweep(path: PathLike) -> LayerSweep:
    tree = stats.decode_estimates(storage.read_tree(path, "sweep"))
    shared = {"provenance": tree["provenance"], "fitted_on": frozenset(tree.pop("fitted_on"))}
    vectors = [SteeringVector.from_tree(vector | shared) for vector in tree["vectors"]]
    by_place = {(vector.layer, vector.details["pooling"]): vector for vector in vectors}
    return LayerSweep(**{**tree, "vectors": by_place, "provenance": Provenance(**tree["provenance"])})


def sweep_layers(
    traces: TraceSet, *, positive: str, negative: str, seed: int = 0, method: str = "mean_diff"
) -> LayerSweep:
    """Fit on the training part of `traces.split(seed)`, choose on validation, and report once on test."""
    columns = candidate_columns(traces, None, None)
    split = train, validation, test = split_contrast(traces, positive, negative, seed)
    vectors = fit_candidates(train, columns, method)
    axes = {column: vector.axis for column, vector in vectors.items()}
    scores = project(validation.traces, axes)
    rows = {}
    for column in columns:
        values = scores.get(column, np.zeros(len(validation.traces)))
        rows[column] = {
            "layer": layer_of(column[0]),
            "pooling": column[1],
            "auc": stats.auc(values, validation.is_positive, validation.groups),
            "effect_size": stats.effect_size(values, validation.is_positive),
        }
    best = max(vectors, key=lambda column: (rows[column]["auc"], rows[column]["effect_size"]))
    axis, origin = axes[best], vectors[best].origin
    assert origin is not None
    in_gaps = (project(test.traces, {best: axis})[best] - float(axis @ origin)) / float(axis @ axis)
    return LayerSweep(
        positive=positive,
        negative=negative,
        seed=seed,
        best_layer=vectors[best].layer,
        best_pooling=best[1],
        test_auc=stats.auc(in_gaps, test.is_positive, test.groups),
        baselines=surface_baselines(split, best, seed),
        layer_rows=list(rows.values()),
        category_rows=_by_category(test, in_gaps),
        projections={
            positive: in_gaps[test.is_positive].tolist(),
            negative: in_gaps[~test.is_positive].tolist(),
        },
        vectors={(vector.layer, pooling): vector for (_, pooling), vector in vectors.items()},
        provenance=traces.provenance,
    )


def _by_category(test: Contrast, scores: stats.Values) -> list[Json]:
    prompts, rows = test.traces.prompts, []
    labels, categories = np.array(prompts.labels), np.array([prompt.category or "" for prompt in prompts])
    for label, category in sorted({(prompt.label, prompt.category) for prompt in prompts if prompt.category}):
        own = (labels == label) & (categories == category)
        kept = own | (labels != label)
        area = stats.auc(scores[kept], test.is_positive[kept], np.array(test.groups)[kept])
        rows.append({"label": label, "category": category, "n": int(own.sum()), "auc": area})
    return rows
