import re
from pathlib import Path

from mechsteer.cli import finding, models
from mechsteer.cli.main import app

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
GENERATING = ("steer", "evaluate", "attack")


def test_every_example_runs(run, fluent, monkeypatch):
    real = models.DEFAULT_MODEL
    for module in (models, finding):
        monkeypatch.setattr(module, "DEFAULT_MODEL", "tiny")
    lines = re.findall(r"^mechsteer (.*)", MANUAL.replace(real, "tiny"), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        shorten = line.startswith(GENERATING) and not re.search("--rejudge|--harden|pairs.json", line)
        ran = run(line + " --max-new-tokens 3" * shorten)
        # Whether any setting fits the budget is chance on a random model.
        assert ran.code in ((0, 1) if "--search" in line else (0,)), f"{line}\n{ran.out}{ran.err}"
        assert ran.out.strip()
    for name in ("layers.png", "report.html", "hardened.png", "hardened-rounds.safetensors", "course.json"):
        assert Path(name).stat().st_size
    for name in [*Path().glob("*.safetensors"), "attack.json", "refusal.gguf", "course.json", "traces/cyber"]:
        assert run(f"show {name} --json").json["kind"]
    assert run("show hardened.safetensors --json").json["kind"] == "defense"
    assert run("report attack.json hardened-rounds.safetensors monitor.safetensors -o all.html").code == 0


def test_every_verb_is_listed():
    verbs = {command.callback.__name__ for command in app.registered_commands}
    assert verbs <= set(re.findall(r"^\| `(\w+)` \|", MANUAL, re.MULTILINE))
