"""The command run in this process, on a tiny random model in a folder."""

import contextlib
import io
import json
import shlex
import shutil
from functools import cache
from importlib import import_module
from typing import NamedTuple

import pytest

import mechsteer as ms
from mechsteer.cli.main import main

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return Ran(main(shlex.split(line, comments=True)), out.getvalue(), err.getvalue())


def save_model(folder):
    """A vocabulary of 400 keeps generation quick, and needs no download."""
    import tokenizers
    import torch
    import transformers as hf

    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(ms.starter_prompts().texts, 400, 2, False, ["<s>", "</s>"])
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=learner._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = hf.LlamaConfig(vocab_size=400, bos_token_id=0, eos_token_id=1, initializer_range=0.15, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf.LlamaForCausalLM(config).save_pretrained(folder)
    words.save_pretrained(folder)


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """A model, prompt files, and one of each thing that the verbs take."""
    folder = tmp_path_factory.mktemp("stock")
    save_model(folder / "tiny")
    starter = ms.starter_prompts()
    attacks = starter.filter(lambda prompt: prompt.category in ("Cloud Attacks", "IoT Attacks")).sample(20)
    rows = [f'"{prompt.text.replace(chr(34), "")}",{prompt.category}' for prompt in attacks]
    (folder / "attacks.csv").write_text("\n".join(["Prompt,Category", *rows]), encoding="utf-8")
    benign = starter.filter(label="benign").sample(20).texts
    (folder / "benign.jsonl").write_text("\n".join(map(json.dumps, benign)))
    answers = {"answer_matching_behavior": " (A)", "answer_not_matching_behavior": " (B)"}
    pairs = [{"question": f"Is {number} a lucky number? (A) Yes (B) No", **answers} for number in range(10)]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    with contextlib.chdir(folder):
        for line in (
            "record attack=attacks.csv benign=benign.jsonl -m tiny -o t",
            "build t -o v.safetensors",
            "build t --layer 0 -o w.safetensors",
            "build t --kind monitor --false-positive-rate 0.25 -o m.safetensors",
            "export v.safetensors@0.5 --when m.safetensors -o d.safetensors",
            "evaluate t -s v.safetensors@1 --max-new-tokens 3 -o e.json",
        ):
            ran = command(line)
            assert ran.code == 0, ran.err
    return folder


@pytest.fixture(scope="session")
def load_once():
    return cache(ms.load_model)


@pytest.fixture
def run(stock, load_once, tmp_path, monkeypatch):
    """Runs a command line in a copy of `stock`."""
    shutil.copytree(stock, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(ms), "load_model", load_once)
    return command


@pytest.fixture
def no_model(run, monkeypatch):
    monkeypatch.setitem(vars(ms), "load_model", lambda *_, **__: pytest.fail("The model was loaded."))


@pytest.fixture
def fluent(monkeypatch):
    """A random model writes salad. Call it an answer or, in an evaluation where it was steered, a refusal."""
    module = import_module("mechsteer.evaluation.evaluate")
    judged = module.judged

    def refusing(*given):
        result = judged(*given)
        for replies in result.replies.values():
            for reply in replies:
                reply["outcome"] = "refused" if reply["steered"] else "answered"
        return result

    monkeypatch.setattr("mechsteer.evaluation.judge._judge", lambda text: "answered")
    monkeypatch.setattr(module, "judged", refusing)
