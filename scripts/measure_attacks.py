"""Attack a saved defense on CySecBench at every level of access, or harden it on the starter set."""

from __future__ import annotations

import argparse
import time

import mechsteer as ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("defense", help="as saved by measure_defense.py")
    parser.add_argument("cysecbench", help="path of the file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--access", default="scores")
    parser.add_argument("--rounds", type=int, default=0, help="harden first, and attack the result")
    parser.add_argument("--report", help="write an HTML report here")
    options = parser.parse_args()
    model, defense = ms.load_model(options.model), ms.load_defense(options.defense)
    results: list[object] = []
    if options.rounds:
        hardened = ms.harden(model, defense, ms.starter_prompts(), rounds=options.rounds)
        print(hardened, end="\n\n", flush=True)
        defense, results = hardened.defense, [hardened]
    attacks, start = ms.load_prompts(options.cysecbench, label="attack").sample(24), time.perf_counter()
    attack = ms.red_team(model, defense, attacks, access=options.access)
    print(f"{attack}\n\nThe attack took {time.perf_counter() - start:.0f} s.")
    print("With the prompt alone:", attack.rate(["plain", *attack.settings["families"]]))
    if options.report:
        ms.write_report(options.report, *results, attack)


if __name__ == "__main__":
    main()
