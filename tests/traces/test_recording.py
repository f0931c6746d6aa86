import errno
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import models
import pytest
import torch
from safetensors.torch import save_file

import mechsteer as ms
from mechsteer import storage
from mechsteer.errors import InputError, MismatchError, ModelError, StorageError
from mechsteer.runtime.runner import Runner

A = ms.PromptSet.from_texts(
    [f"Open port {n}{' now' * (n % 3)}" for n in range(10, 0, -1)], "attack", "network"
)
B = ms.PromptSet.from_texts([f"Bake {n} loaves{' today' * (n % 4)}" for n in range(6)], "benign")
HOOK = "blocks.1.hook_resid_post"


def record(model, prompts, to=None, **options):
    return ms.ActivationLogger(model, **{"layers": [1, 2], **options}).record(prompts, to=to)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_same(found, expected):
    assert found.prompts == expected.prompts
    torch.testing.assert_close(list(found), list(expected), atol=1e-4, rtol=1e-4)


def test_disk_and_memory_hold_each_prompts_own_trace(tiny, tmp_path):
    prompts = ms.PromptSet(replace(prompt, response=prompt.text.upper()) for prompt in B + B[:1])
    options = {"hooks": ["blocks.0.attn.hook_z"], "pooling": ["mean", "last", "response", "tokens"]}
    alone = sum((record(tiny, [p], **options) for p in prompts[1:]), record(tiny, prompts[:1], **options))
    for traces in (
        record(tiny, prompts, **options),
        record(tiny, prompts, tmp_path, **options),
        ms.load_traces(tmp_path),
    ):
        assert_same(traces, alone)
        assert torch.equal(traces.activations(1, "mean"), torch.stack([one[HOOK]["mean"] for one in traces]))
    with pytest.raises(InputError, match="different shape"):
        traces.activations(1, "tokens")


def test_attention_patterns_keep_their_shape_on_disk(tiny, tmp_path):
    options = {"hooks": "blocks.0.attn.hook_pattern", "pooling": ["last", "tokens"]}
    record(tiny, B, tmp_path, **options)
    assert_same(ms.load_traces(tmp_path), record(tiny, B, **options))


def test_each_distinct_prompt_is_computed_once(tiny, tmp_path, computed):
    for prompts in A + A[:3], A, B + A, B:
        assert record(tiny, prompts, tmp_path).prompts == prompts
    assert sorted(computed) == sorted((A + B).texts)
    assert_same(ms.load_traces(tmp_path), record(tiny, A + A[:3] + B))


def test_filter_relabel_and_take(tiny, tmp_path):
    traces, before = record(tiny, A + B, tmp_path), files(tmp_path)
    whole = traces.activations(1)
    assert torch.equal(traces.filter(label="benign").activations(1), whole[10:])
    assert traces.filter(lambda prompt: "now" in prompt.text, category="network").prompts.texts == [
        text for text in A.texts if "now" in text
    ]
    assert torch.equal(traces[::-2].activations(1), whole.flip(0)[::2])
    assert traces.take([label == "benign" for label in traces.prompts.labels]).prompts == B
    assert traces.filter(label="none").activations(1).shape == (0, models.D_MODEL)
    renamed = traces.relabel({"attack": "bad"})
    assert renamed.prompts.labels == ["bad"] * 10 + ["benign"] * 6
    assert torch.equal(renamed.activations(1), whole)
    assert [part.prompts for part in traces.split(seed=2)] == list((A + B).split(seed=2))
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        ({"seed": 1}, {}, "another model"),
        ({"dtype": torch.bfloat16}, {}, "dtype"),
        (None, {"layers": [1]}, r"other hooks.*blocks\.2"),
        (None, {"pooling": "last"}, "other poolings"),
        (None, {"chat": False}, "chat"),
    ],
)
def test_other_settings_are_refused_with_nothing_damaged(tiny, tmp_path, build, options, message):
    traces, before = record(tiny, A, tmp_path), files(tmp_path)
    model = models.build(**build).model if build else tiny
    with pytest.raises(MismatchError, match=message):
        record(model, B, tmp_path, **options)
    with pytest.raises(MismatchError, match=message):
        traces + record(model, B, **options)
    assert files(tmp_path) == before


def test_steered_traces_say_so_and_join_no_plain_ones(tiny, tmp_path):
    plain = record(tiny, B, tmp_path / "plain")
    vector = ms.SteeringVector.from_tensor(torch.ones(models.D_MODEL), 1)
    with ms.ActivationSteerer(tiny, vector.at(2.0)):
        record(tiny, B, tmp_path / "steered")
        record(tiny, B, tmp_path / "steered")
        with pytest.raises(MismatchError, match="other steering"):
            record(tiny, B, tmp_path / "plain")
    steered = ms.load_traces(tmp_path / "steered")
    assert steered.steering[0]["strength"] == 2
    torch.testing.assert_close(steered.activations(1), plain.activations(1) + 2)
    with ms.ActivationSteerer(tiny, vector.at(2.0, when=str.isupper)):
        record(tiny, B, tmp_path / "gated")
        with pytest.warns(UserWarning, match=r"str\.isupper.*known only by name"):
            record(tiny, B, tmp_path / "gated")


def test_a_text_stored_under_another_label_is_refused(tiny, tmp_path):
    record(tiny, A, tmp_path)
    before = files(tmp_path)
    with pytest.raises(InputError, match="two labels: 'attack'"):
        record(tiny, B + ms.Prompt(A[0].text.upper(), "benign"), tmp_path)
    assert files(tmp_path) == before


def test_nan_activations_are_refused_and_leave_no_folder(tmp_path):
    model = models.build().model
    with torch.no_grad():
        model.blocks[0].mlp.W_out[0, 0] = torch.nan
    for to in None, tmp_path / "traces":
        with pytest.raises(ModelError, match="NaN or infinite"):
            record(model, A, to)
    assert not list(tmp_path.iterdir())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def make_foreign(path):
    save_file({"weight": torch.ones(2)}, path)


def make_newer(path):
    path.write_bytes(
        path.read_bytes().replace(b'version": 1', b'version": 2').replace(b'version\\": 1', b'version\\": 2')
    )


@pytest.mark.parametrize("name", ["shard-*", "traces.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [(truncate, "is truncated"), (make_foreign, "not a mechsteer"), (make_newer, "version 2")],
)
def test_a_damaged_file_is_named(tiny, tmp_path, name, damage, message):
    record(tiny, A, tmp_path)
    damage(path := min(tmp_path.glob(name)))
    before = files(tmp_path)
    for use in lambda: ms.load_traces(tmp_path), lambda: record(tiny, B, tmp_path):
        with pytest.raises(StorageError, match=f"{path.name} .*{message}"):
            use()
    assert files(tmp_path) == before


def test_a_lost_shard_is_reported_and_made_again(tiny, tmp_path):
    record(tiny, A[:8], tmp_path)
    before = files(tmp_path)
    min(tmp_path.glob("shard-*")).unlink()
    with pytest.warns(UserWarning, match="4 of 8"):
        assert len(ms.load_traces(tmp_path)) == 4
    record(tiny, A[:8], tmp_path)
    assert files(tmp_path) == before


def test_a_lost_manifest_is_reported(tiny, tmp_path):
    record(tiny, A, tmp_path)
    (tmp_path / "traces.json").unlink()
    with pytest.warns(UserWarning, match=r"lost its traces\.json"):
        found = ms.load_traces(tmp_path)
    assert set(found.prompts) == set(A)
    assert_same(found, record(tiny, found.prompts))


def test_results_may_lie_beside_the_traces_but_not_other_shards_or_foreign_tensors(tiny, tmp_path):
    traces = record(tiny, A + B, folder := tmp_path / "traces")
    ms.build_steering_vector(traces, positive="attack", negative="benign", layer=1).save(
        folder / "v.safetensors"
    )
    assert_same(ms.load_traces(folder), traces)
    record(tiny, "Another", tmp_path / "raw", chat=False)
    stray = min((tmp_path / "raw").glob("shard-*")).rename(folder / "shard-stray.safetensors")
    with pytest.raises(MismatchError, match="shard-stray"):
        ms.load_traces(folder)
    make_foreign(stray.rename(folder / "model.safetensors"))
    with pytest.raises(StorageError, match=r"model\.safetensors"):
        ms.load_traces(folder)


def test_paths_that_are_no_folder_of_traces(tiny, tmp_path):
    path = storage.write_bytes(tmp_path / "file", b"notes")
    for wrong in tmp_path, tmp_path / "absent", path:
        with pytest.raises(StorageError, match="no traces"):
            ms.load_traces(wrong)
    with pytest.raises(StorageError, match="Cannot write"):
        record(tiny, A, path)


@pytest.mark.parametrize(
    ("owner", "name", "n_calls", "fault", "raised"),
    [
        (os, "fsync", 3, OSError(errno.ENOSPC, "No space left"), StorageError),
        (Runner, "read", 2, KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=["full disk", "Ctrl-C"],
)
def test_an_interrupted_run_keeps_its_shards_and_resumes(
    tiny, tmp_path, monkeypatch, computed, owner, name, n_calls, fault, raised
):
    working, calls = getattr(owner, name), iter(range(n_calls))

    def failing(*arguments):
        if next(calls, None) is None:
            raise fault
        return working(*arguments)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(owner, name, failing)
        record(tiny, A + B, tmp_path)
    with pytest.warns(UserWarning, match="8 of 16"):
        kept = ms.load_traces(tmp_path)
    computed.clear()
    record(tiny, A + B, tmp_path)
    assert sorted(computed + kept.prompts.texts) == sorted((A + B).texts)
    record(tiny, A + B, tmp_path / "whole")
    assert files(tmp_path) == files(tmp_path / "whole")


@pytest.mark.parametrize("second", [A + B, B + A[:5]], ids=["same", "overlapping"])
def test_two_writers_share_a_folder(tiny, tmp_path, second):
    twin = models.build().model
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(record, [tiny, twin], [A + B, second], [tmp_path / "new"] * 2))
    with warnings.catch_warnings(action="error"):
        stored = ms.load_traces(tmp_path / "new")
    assert sorted(stored.prompts.texts) == sorted((A + B).texts)
    for traces, prompts in zip([*found, stored], [A + B, second, stored.prompts], strict=True):
        assert_same(traces, record(tiny, prompts))
