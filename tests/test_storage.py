import csv
import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from mechsteer import storage
from mechsteer.errors import StorageError

KINDS = pytest.mark.parametrize(
    ("write", "read"), [(storage.write_json, storage.read_json), (storage.write_tree, storage.read_tree)]
)


@KINDS
def test_a_file_says_what_it_holds(tmp_path, write, read):
    body = {"text": "naïve \ud83d", "rows": [1, None, {"x": 0.1}]}
    path = write(tmp_path / "new" / "file", "vector", body)
    assert (read(path, "vector"), storage.kind_of(path)) == (body, "vector")
    with pytest.raises(StorageError, match=r"holds a mechsteer\.vector, where a mechsteer\.sweep"):
        read(path, "sweep")


def test_a_tree_keeps_its_tensors_after_the_file_is_gone(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    tree = {"a": [shared, {"b": shared.T}], "c": shared.bfloat16()}
    loaded = storage.read_tree(path := storage.write_tree(tmp_path / "file", "vector", tree), "vector")
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(loaded, tree, rtol=0, atol=0)


@KINDS
def test_a_newer_format_is_refused(tmp_path, monkeypatch, write, read):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        write(tmp_path / "future", "vector", {})
    with pytest.raises(StorageError, match=r"future has format version 2.*Upgrade"):
        read(tmp_path / "future", "vector")


def test_a_file_cut_anywhere_is_named(tmp_path):
    path = storage.write_tree(tmp_path / "cut", "vector", {"x": torch.ones(4)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(StorageError, match="cut is truncated"):
            storage.read_tree(path, "vector")


@pytest.mark.parametrize(
    "read", [storage.read_json, storage.read_tree, lambda path, _: storage.kind_of(path)]
)
def test_foreign_and_missing_files_are_named(tmp_path, read):
    save_file({"weight": torch.ones(2)}, tmp_path / "weights")
    for name, content in {"object": b'{"a": 1}', "list": b"[1]", "binary": bytes(range(256))}.items():
        (tmp_path / name).write_bytes(content)
    for path in [*tmp_path.iterdir(), tmp_path / "absent", tmp_path]:
        with pytest.raises(StorageError, match=path.name):
            read(path, "vector")


def test_nothing_is_overwritten_unasked(tmp_path):
    path = storage.write_bytes(tmp_path / "file", b"one")
    storage.write_bytes(path, b"one")
    with pytest.raises(StorageError, match="already exists"):
        storage.write_bytes(path, b"two")
    assert path.read_bytes() == b"one"
    assert storage.write_bytes(path, b"two", overwrite=True).read_bytes() == b"two"
    with pytest.raises(StorageError, match="Cannot write"):
        storage.write_bytes(path / "below a file", b"three")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), StorageError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_what_was_there(tmp_path, monkeypatch, fault, raised):
    def fail(_descriptor):
        raise fault

    path = storage.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        storage.write_bytes(path, b"new", overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_half_written_file_goes_only_once_its_writer_is_dead(tmp_path):
    stall = "os.fsync = lambda _: (print(flush=True), input())"
    code = (
        f"import os, sys; from mechsteer import storage; {stall}; storage.write_bytes(sys.argv[1], b'lost')"
    )
    command = [sys.executable, "-c", code, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        storage.write_bytes(tmp_path / "first", b"1")
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        writer.kill()
    storage.write_bytes(tmp_path / "second", b"2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_a_reader_never_sees_a_mixture_of_two_writers(tmp_path):
    def write_and_read(number):
        path = storage.write_bytes(tmp_path / "file", bytes([number]) * 100_000, overwrite=True)
        return len(content := path.read_bytes()), len(set(content))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(60))) == {(100_000, 1)}


def test_work_that_another_holds_comes_last(tmp_path):
    held, order = storage.lock(tmp_path, "a"), []
    for index, claim in storage.claim_each(tmp_path, ["a", "b", "c"]):
        with claim:
            order.append(index)
            assert storage.lock(tmp_path, "abc"[index], wait=False) is None
        if index == 2:
            held.close()
    assert order == [1, 2, 0]


def test_a_csv_holds_no_live_formula(tmp_path):
    frame = pd.DataFrame({"text": ["=1+1", " @SUM(A1)", "plain"], "value": [-1.5, 2, 3]})
    text = storage.write_csv(tmp_path / "table.csv", frame).read_text("utf-8-sig")
    assert list(csv.reader(text.splitlines()))[1:] == [
        ["'=1+1", "-1.5"],
        ["' @SUM(A1)", "2.0"],
        ["plain", "3.0"],
    ]


def test_a_digest_ignores_key_order():
    assert storage.digest(json.loads('{"a": 1, "b": 2}')) == storage.digest({"b": 2, "a": 1})
    assert storage.digest({"a": 1}) != storage.digest({"a": 2})
