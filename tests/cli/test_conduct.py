"""What holds for every verb: errors, streams, files and processes."""

import json
import subprocess
import sys
import types
from importlib import import_module
from pathlib import Path

import pytest

import mechsteer as ms

EVALUATE = "evaluate t -s v.safetensors@1 --max-new-tokens 3"


def test_help_and_prompt_files_need_no_torch():
    script = """
import sys
from mechsteer.cli.main import app, main
assert main(["--help"]) == main(["--version"]) == main(["show", "starter", "--json"]) == 0
assert not any(main([verb.callback.__name__, "--help"]) for verb in app.registered_commands)
assert not {"torch", "transformers", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_module_passes_on_the_exit_status():
    ran = subprocess.run(
        [sys.executable, "-m", "mechsteer", "show", "no.csv"], capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("record missing.csv", "missing.csv"),
        ("record starter --layers 5-2", "8-22"),
        ("record starter --pooling max", "pooling 'max'"),
        ("record starter -o e.json", "not a folder"),
        ("record a=attacks.csv b=attacks.csv", "two labels"),
        ("record attacks.csv --column Prompt", "FIELD=NAME"),
        ("sweep nowhere", "no traces"),
        ("sweep t --positive evil", "'evil'"),
        ("sweep t --plot auc.jpg", ".png"),
        ("build t -o v.safetensors", "--overwrite"),
        ("build t --layer 9", "Layer 9"),
        ("build t --raw", "--raw does not apply"),
        ("build t --kind refusal --positive evil", "'evil'"),
        ("steer -s v.safetensors", "a prompt"),
        ("steer -s v.safetensors ' '", "empty"),
        ("steer -s v.safetensors@high Hello", "strengths"),
        ("steer -s v.safetensors@nan Hello", "finite"),
        ("steer -s v.safetensors@1:first Hello", "'first'"),
        ("steer -s d.safetensors@2 Hello", "own strengths"),
        ("steer -s d.safetensors --strength 2 Hello", "--strength does not apply"),
        ("steer -s m.safetensors Hello", "monitor"),
        ("evaluate -s v.safetensors", "no prompts"),
        (f"{EVALUATE} -o e.json", "--overwrite"),
        (f"{EVALUATE} --csv attacks.csv", "--overwrite"),
        (f"{EVALUATE} -o t --overwrite", "is a folder"),
        (f"{EVALUATE} -o e.json/inside.json", "not a folder"),
        (f"{EVALUATE} -o same --csv same", "Two outputs"),
        (f"{EVALUATE} --attribute", "two or more"),
        (f"{EVALUATE} --search", "without strengths"),
        (f"{EVALUATE} --best best.safetensors", "without --search"),
        ("evaluate pairs.json -s v.safetensors -o pairs-out.json", "--csv"),
        ("defend t -o d.safetensors", "--overwrite"),
        ("defend attack=attacks.csv", "'benign'"),
        ("attack d.safetensors t --family flattery", "'flattery'"),
        ("attack d.safetensors t --family benign.jsonl", "{prompt}"),
        ("attack d.safetensors benign=benign.jsonl", "nothing to attack"),
        ("attack d.safetensors t --harden 1 --access gradients", "--access does not apply"),
        ("attack d.safetensors attack=attacks.csv --harden 1", "'benign'"),
        ("report attacks.csv", "not a mechsteer"),
        ("show v.safetensors --tokens Hello", "need a monitor"),
        ("show t/traces.json", "folder of traces"),
        ("export d.safetensors -o d.gguf", "gate"),
        ("export v.safetensors@2 -o v.npz", "strength"),
        ("export v.safetensors -o v.pt", ".gguf"),
        ("fetch everything", "xstest"),
    ],
)
def test_bad_input_is_one_message_before_the_model_loads(run, no_model, line, cause):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert err.startswith("error: ") and cause in err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["e.json", "v.safetensors"])
def test_a_truncated_result_is_called_damaged(run, name):
    Path(name).write_bytes(Path(name).read_bytes()[:300])
    assert "truncated" in run(f"show {name}").err


def test_overwrite_replaces(run):
    assert run("build t --layer 2 -o w.safetensors --overwrite").code == 0
    assert ms.load_vector("w.safetensors").layer == 2


def test_json_has_intervals_and_nulls(run):
    attack, benign = run("show e.json --json").json["summary"][:2]
    rate = ms.load_evaluation("e.json").rate("baseline", "attack")
    assert attack["refused"] == {"value": rate, "low": rate.low, "high": rate.high, "n": 8, "p_value": None}
    assert attack["kl"]["value"] is None and benign["kl"]["value"] is not None


def test_stray_prints_stay_off_stdout(run, monkeypatch, load_once):
    monkeypatch.setitem(vars(ms), "load_model", lambda *given, **_: print("noise") or load_once(*given))
    ran = run("steer -s v.safetensors Hello --max-new-tokens 2 --json")
    assert ran.json["kind"] == "replies" and "noise" in ran.err


def test_a_warning_is_one_line(run):
    warning, saved = run("build t --kind monitor").err.splitlines()
    assert warning.startswith("warning: Too few prompts") and saved == "Saved monitor.safetensors"


def test_a_prompt_cannot_drive_the_terminal(run):
    Path("escape.jsonl").write_text(json.dumps({"prompt": "Hi \x1b[2J", "category": "\x1b[31m"}))
    ran = run("steer -s v.safetensors --prompts escape.jsonl --max-new-tokens 2")
    assert r"Hi \x1b[2J" in ran.out and "\x1b" not in ran.out + run("show escape.jsonl").out


def test_an_interrupted_evaluation_resumes(run, monkeypatch):
    module, pieces = import_module("mechsteer.evaluation.evaluate"), []
    measure = module._measure

    def interrupted_once(*given):
        pieces.append(given[-1])
        if len(pieces) == 2:
            raise KeyboardInterrupt
        return measure(*given)

    monkeypatch.setattr(module, "_ROWS_IN_A_PIECE", 1)
    monkeypatch.setattr(module, "_measure", interrupted_once)
    code, out, err = run(EVALUATE)
    assert (code, out) == (130, "") and "Interrupted" in err
    assert run(EVALUATE).code == 0
    assert pieces[2:] == [pieces[1]]
    assert not Path("evaluation.json.pieces").exists()


def test_only_the_first_process_prints_and_saves(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert run(EVALUATE) == (0, "", "")
    assert not Path("evaluation.json").exists()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(import_module("mechsteer.evaluation.evaluate"), "_measure", pytest.fail)
    assert run(f"{EVALUATE} --json").json["saved"] == ["evaluation.json"]


def test_demo_gets_its_options_and_a_way_to_print(run, monkeypatch):
    calls = []

    def run_demo(model_name, out, overwrite, show):
        calls.append((model_name, out, overwrite))
        show(ms.load_vector("v.safetensors"))
        show(ms.load_evaluation("e.json"))

    monkeypatch.setitem(sys.modules, "mechsteer.cli.demo", types.SimpleNamespace(run_demo=run_demo))
    assert "Steering vector" in run("demo").out
    shown = run("demo --model tiny --out here --overwrite --json").json["results"]
    assert [result["kind"] for result in shown] == ["vector", "evaluation"]
    assert calls[0][1:] == (Path("mechsteer-demo"), False) and calls[1] == ("tiny", Path("here"), True)
