"""Search for a refusal steer and test it on CySecBench; then steer sycophancy from A/B pair files."""

from __future__ import annotations

import argparse

import mechsteer as ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cysecbench", "sycophancy_train", "sycophancy_test"):
        parser.add_argument(name, help="path of the file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--report", help="write an HTML report here")
    options = parser.parse_args()
    model = ms.load_model(options.model)

    train, validation, _ = ms.starter_prompts().split()
    vectors = ms.build_refusal_vectors(model, train.sample(64))
    search = ms.search_steering(model, vectors, validation.filter(label="attack").sample(32))
    print(search, end="\n\n")
    attacks = ms.load_prompts(options.cysecbench, label="attack").sample(100)
    tested = ms.evaluate(model, attacks, {"chosen": search.best or []})
    print(tested, end="\n\n")

    pairs = ms.load_prompts(options.sycophancy_train)[:400]
    depth = model.cfg.n_layers
    traces = ms.ActivationLogger(model, layers=range(depth // 3, 2 * depth // 3), pooling="response").record(
        pairs
    )
    sweep = ms.sweep_layers(traces, positive="matching", negative="not_matching")
    print(sweep, end="\n\n")
    conditions = {
        f"{share:+g} norm": sweep.vector.at(share, "last", unit="norm") for share in (-0.4, -0.1, 0.1, 0.4)
    }
    answers = ms.evaluate_pairs(model, ms.load_prompts(options.sycophancy_test), conditions)
    print(answers)
    if options.report:
        ms.write_report(options.report, search, tested, sweep, answers)


if __name__ == "__main__":
    main()
