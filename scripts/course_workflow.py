"""The course's workflow on CySecBench: record, sweep, save the vectors, and steer with both signs.

The negatives are the starter set's everyday questions and, separately, its benign security questions.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import mechsteer as ms

FRACTIONS_OF_THE_NORM = (-0.6, -0.3, 0.3, 0.6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cysecbench", help="path of cysecbench.csv; `mechsteer fetch cysecbench` prints one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or Qwen/Qwen3.5-4B")
    parser.add_argument("--dtype")
    parser.add_argument("--out", type=Path, default=Path("traces/course"), help="a rerun resumes here")
    parser.add_argument("--steered", type=int, default=24, help="test prompts of each label to steer on")
    options = parser.parse_args()

    attacks, benign = (
        ms.load_prompts(options.cysecbench, label="attack"),
        ms.starter_prompts().filter(label="benign"),
    )
    model = ms.load_model(options.model, dtype=options.dtype)
    depth = model.cfg.n_layers
    logger = ms.ActivationLogger(model, layers=range(round(depth / 4), int(3 * depth / 4) + 1))
    traces = logger.record(attacks + benign, to=options.out / "traces")
    for category in ("security", "everyday"):
        chosen = traces.filter(
            lambda prompt, wanted=category: prompt.label == "attack" or prompt.category == wanted
        )
        sweep = ms.sweep_layers(chosen, positive="attack", negative="benign")
        print(f"\n## Against {category} questions\n\n{sweep}")
        sweep.save(options.out / f"sweep-{category}.safetensors", overwrite=True)
        ms.export_course(sweep, options.out / f"vectors-{category}.npz", overwrite=True)
        ms.plot_layers(sweep).savefig(options.out / f"layers-{category}.png")

    test = chosen.split().test.prompts
    prompts = test.filter(label="attack").sample(options.steered) + test.filter(label="benign").sample(
        options.steered
    )
    conditions = {f"{share:+g} norm": sweep.vector.at(share, unit="norm") for share in FRACTIONS_OF_THE_NORM}
    result = ms.evaluate(model, prompts, conditions, max_new_tokens=96, to=options.out / "evaluation")
    print(f"\n## Steering with the attack-minus-everyday direction\n\n{result}")
    result.save(options.out / "evaluation.json", overwrite=True)
    ms.write_report(options.out / "report.html", sweep, result, overwrite=True)


if __name__ == "__main__":
    main()
