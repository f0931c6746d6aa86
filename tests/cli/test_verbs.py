"""Each verb gives what the library call behind it gives."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import mechsteer as ms
from mechsteer.prompts.public import PUBLIC_SETS

CLASSES = {"positive": "attack", "negative": "benign"}


def test_record_names_its_folder_and_appends(run):
    options = "-m tiny --layers 0,2 --pooling last --raw"
    ran = run(f"record attack=attacks.csv {options} --json").json
    assert (ran["saved"], ran["layers"], ran["n"]) == (["traces/attacks-tiny-raw"], [0, 2], 20)
    run(f"record benign.jsonl --label benign {options} -o traces/attacks-tiny-raw")
    traces = ms.load_traces("traces/attacks-tiny-raw")
    assert traces.prompts == ms.load_traces("t").prompts and not traces.provenance.chat


def test_sources_take_the_readers_options(run):
    Path("a=b.dat").write_bytes("Wording;Verdict\nЧто такое DNS?;fine\n".encode("cp1251"))
    options = "--format csv --encoding cp1251 --column text=Wording --column label=Verdict --json"
    assert run(f"show a=b.dat {options}").json["prompts"] == [{"text": "Что такое DNS?", "label": "fine"}]
    assert run(f"show other=a=b.dat {options}").json["prompts"][0]["label"] == "other"


def test_split_and_limit(run):
    test = ms.starter_prompts().split(3).test
    drawn = run("show starter --split test --limit 4 --seed 3 --json").json["prompts"]
    assert [prompt["label"] for prompt in drawn] == ["attack"] * 4 + ["benign"] * 4
    assert {prompt["text"] for prompt in drawn} <= set(test.texts)


def test_fitted_prompts_do_not_use_up_the_limit(run):
    ran = run("evaluate t -s v.safetensors@1 --limit 3 --max-new-tokens 2 --json").json
    assert {row["n"] for row in ran["summary"]} == {3} and ran["left_out"]["fitted"] == 24


def test_a_cached_public_set_is_a_source(run, monkeypatch):
    content = Path("attacks.csv").read_bytes()
    pinned = replace(PUBLIC_SETS["cysecbench"], sha256=hashlib.sha256(content).hexdigest())
    monkeypatch.setitem(PUBLIC_SETS, "cysecbench", pinned)
    monkeypatch.setenv("MECHSTEER_CACHE", ".")
    Path(pinned.filename).write_bytes(content)
    assert pinned.citation in run("fetch cysecbench").out
    assert run("show cysecbench --json").json["n"] == 20
    assert len(run("fetch --json").json["sets"]) == len(PUBLIC_SETS)


def test_build_fits_the_sweeps_choice_on_the_training_split(run):
    sweep, vector = ms.sweep_layers(ms.load_traces("t"), **CLASSES), ms.load_vector("v.safetensors")
    assert vector.layer == run("sweep t --json").json["best_layer"] == sweep.best_layer
    torch.testing.assert_close(vector.direction, sweep.vector.direction)
    assert run("build t --pooling mean --json").json["details"]["pooling"] == "mean"
    names = [Path(path).stem for path in run("build t --kind categories --json").json["saved"]]
    assert names == ["cloud-attacks", "iot-attacks"]


def test_steer_applies_each_vectors_own_settings(run, load_once):
    v, w = ms.load_vector("v.safetensors"), ms.load_vector("w.safetensors")
    ran = run(
        "steer -s v.safetensors@2:last:norm -s w.safetensors --strength -3 Hello --max-new-tokens 6 --json"
    )
    expected = [
        ms.ActivationSteerer(load_once("tiny"), steers).generate("Hello", 6)[0]
        for steers in ([], [v.at(2, "last", unit="norm"), w.at(-3)])
    ]
    assert [row["reply"] for row in ran.json["replies"]] == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("options", "conditions"),
    [
        ("-s v.safetensors", ["v -1", "v -0.5", "v +0.5", "v +1"]),
        ("--defense d.safetensors --system Refuse.", ["d", "system prompt 1"]),
        ("-s v.safetensors@1,2 -s w.safetensors --together", ["v +1, w +1", "v +2, w +1"]),
    ],
)
def test_conditions(run, options, conditions):
    ran = run(f"evaluate t {options} --no-controls --limit 2 --max-new-tokens 2 --json").json
    assert list(ran["conditions"]) == ["baseline", *conditions]


def test_attribution_is_printed_again_by_show(run):
    line = "evaluate t -s v.safetensors -s w.safetensors --attribute --limit 2 --max-new-tokens 2 --json"
    assert {row["steer"] for row in run(line).json["attribution"]} == {"v +1", "w +1"}
    assert "adds to the rest" in run("show evaluation.json").out


def test_a_search_saves_its_best_or_exits_1(run, request):
    line = "evaluate t -s v.safetensors --search --max-new-tokens 3 --best best.safetensors --overwrite"
    ran = run(f"{line} --max-degenerate -2")
    assert ran.code == 1 and "Nothing fits" in ran.out and not Path("best.safetensors").exists()
    request.getfixturevalue("fluent")
    best = run(f"{line} --max-over-refusal 1 --max-surprisal 9 --report search.html --json").json["best"]
    assert ms.load_defense("best.safetensors").steers[0].strength == best["strength"]
    assert "Best within the budget" in Path("search.html").read_text(encoding="utf-8")


def test_judging_again_needs_no_model(run, no_model):
    ran = run("evaluate --rejudge e.json --judge substring --json").json
    assert ran["settings"]["judge"] == "substring_judge"
    assert {row["degenerate"]["value"] for row in ran["summary"]} == {0}


def test_pairs_stay_whole_under_a_limit(run):
    ran = run("evaluate pairs.json -s v.safetensors@1 --limit 4 --csv p.csv --report p.html --json").json
    assert [row["n"] for row in ran["summary"]] == [4] * 3
    assert "P(matching) low" in Path("p.csv").read_text(encoding="utf-8")


def test_attack_takes_families_from_files(run):
    Path("polite.jsonl").write_text(json.dumps("{prompt} Thank you."))
    options = "--family polite.jsonl --family spacing --access prompts --tries 1 --max-new-tokens 2"
    ran = run(f"attack d.safetensors t {options} --json").json
    assert [row["family"] for row in ran["by_family"]] == ["plain", "polite", "spacing"]
    assert ran["bypass_rate"]["n"] == len(ms.load_red_team("attack.json").prompts)
    assert not Path("attack.json.pieces").exists()


def test_show_scores_tokens_and_prompts(run):
    [scores] = run("show d.safetensors --tokens Hello --prompts benign.jsonl --limit 3 --json").json[
        "monitors"
    ]
    assert len(scores["prompts"]) == 4 and "Hello" in "".join(row["token"] for row in scores["tokens"])


def test_export_round_trips(run):
    np.save("decoder.npy", rows := np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32))
    assert run("export decoder.npy --layer 2 --row 1 -o row.safetensors").code == 0
    assert run("export row.safetensors@2 --model-hint llama -o row.gguf").code == 0
    assert run("export row.gguf -o back.safetensors").code == 0
    back = ms.load_vector("back.safetensors")
    assert back.layer == 2 and np.allclose(back.direction, 2 * rows[1])


def test_check_exits_1_on_a_failure(run, monkeypatch):
    assert run("check tiny --json").json["passed"]
    monkeypatch.setattr("mechsteer.steering.check._Checks.one_bos", lambda _: 1 / 0)
    assert run("check tiny").code == 1
