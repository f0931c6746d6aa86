import json
from dataclasses import replace
from fractions import Fraction

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from synthetic import CLASSES, NORM, planted, provenance

from mechsteer.errors import InputError, MismatchError, StorageError
from mechsteer.vectors.exchange.control_vectors import export_gguf
from mechsteer.vectors.exchange.course import export_course
from mechsteer.vectors.exchange.importing import import_vectors
from mechsteer.vectors.sweep import sweep_layers
from mechsteer.vectors.vector import SteeringVector

MATRIX = torch.arange(1.0, 13).view(3, 4)


@pytest.fixture(scope="module")
def sweep():
    return sweep_layers(planted(100, 50), **CLASSES)


def write_gguf(path, tensors, architecture="controlvector"):
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_folds_in_strengths_and_adds_within_a_layer(sweep, tmp_path):
    a, b, c = sweep.vectors[1, "last"], sweep.vectors[1, "mean"], sweep.vectors[2, "last"]
    path = export_gguf([c.at(0.5, unit="norm"), a.at(2), b.at(-1)], tmp_path / "v.gguf")
    reader = gguf.GGUFReader(path)
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents() == "llama"
    assert reader.fields["controlvector.layer_count"].contents() == 2
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.2"]
    first, second = import_vectors(path)
    assert (first.layer, second.layer) == (1, 2)
    torch.testing.assert_close(first.direction, 2 * a.direction - b.direction)
    torch.testing.assert_close(second.direction, 0.5 * NORM * c.direction / c.norm)
    assert (first.provenance, first.fitted_on) == (a.provenance, a.fitted_on)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"when": str.isupper}, "gate"),
        ({"op": "cap"}, "operator 'cap'"),
        ({"positions": "last"}, "positions"),
    ],
)
def test_exports_refuse_to_lose_part_of_a_steer(sweep, tmp_path, options, lost):
    with pytest.raises(InputError, match=f"would lose its {lost}"):
        export_gguf([sweep.vector, sweep.vector.at(1, **options)], tmp_path / "v.gguf")
    with pytest.raises(InputError, match="would lose"):
        export_course(sweep.vector.at(1, **options), tmp_path / "v")
    assert not list(tmp_path.iterdir())


def test_gguf_refuses_what_no_reader_could_use(sweep, tmp_path):
    bare = SteeringVector.from_tensor(torch.ones(16), 1)
    refused = {
        "layer 0": sweep.vectors[0, "last"],
        "model_hint": bare,
        "typical norm": bare.at(1, unit="norm"),
        "zero vector": sweep.vector.at(0),
        "one or more": [],
    }
    for message, steers in refused.items():
        with pytest.raises(InputError, match=message):
            export_gguf(steers, tmp_path / "v.gguf")
    with pytest.raises(MismatchError):
        export_gguf(
            [sweep.vector, replace(bare, provenance=provenance(16, marks=[1.0]))], tmp_path / "v.gguf"
        )
    assert import_vectors(export_gguf(bare, tmp_path / "v.gguf", model_hint="gpt2"))[0].provenance is None


def test_gguf_from_another_writer(tmp_path):
    tensors = {"direction.10": MATRIX[0].half(), "direction.2": MATRIX[1], "direction.3": torch.zeros(4)}
    path = write_gguf(tmp_path / "v.gguf", tensors)
    assert [vector.layer for vector in import_vectors(path)] == [2, 10]
    (shifted,) = import_vectors(path, layer=9, layer_offset=-1)
    assert torch.equal(shifted.direction, MATRIX[0])
    with pytest.raises(InputError, match="Choose from: 2, 10"):
        import_vectors(path, layer=4)
    with pytest.raises(InputError, match="not a control vector"):
        import_vectors(write_gguf(tmp_path / "model.gguf", tensors, "llama"))


def test_course_files_hold_what_the_notebooks_read(sweep, tmp_path):
    arrays = np.load(export_course(sweep, tmp_path / "qwen3.5"))
    summary = json.loads((tmp_path / "qwen3.5.json").read_text())
    assert arrays["layers"].tolist() == summary["layers"] == [0, 1, 2]
    assert [arrays[name].tolist() for name in ("best_layer", "n_pos", "n_neg")] == [[1], [60], [30]]
    assert arrays["typical_norm"].tolist() == [summary["typical_norm"]] == [NORM]
    assert (summary["n_holdout_pos"], summary["n_holdout_neg"]) == (20, 10)
    assert summary["best_layer_auc"] == sweep.test_auc
    for row in sweep.layer_rows:
        layer, pooling = row["layer"], row["pooling"]
        assert (
            arrays[f"auc_{pooling}"][layer] == summary[f"per_layer_auc_{pooling}"][str(layer)] == row["auc"]
        )
        assert np.array_equal(arrays[f"v_{pooling}_{layer}"], sweep.vectors[layer, pooling].direction)


def test_course_round_trip(sweep, tmp_path):
    for name, source in {"sweep": sweep, "vector": sweep.vector}.items():
        export_course(source, tmp_path / name)
        for suffix in ("npz", "json"):
            (vector,) = import_vectors(tmp_path / f"{name}.{suffix}")
            assert torch.equal(vector.direction, sweep.vector.direction)
            assert (vector.layer, vector.typical_norm, vector.provenance) == (1, NORM, sweep.provenance)
            assert vector.fitted_on == sweep.vector.fitted_on


def test_the_notebooks_own_npz(tmp_path):
    numbers = {"layers": [8, 9], "best_layer": [9], "n_pos": [5], "n_neg": [6], "typical_norm": [30.0]}
    rows = {"v_mean_8": MATRIX[0], "v_mean_9": MATRIX[1], "v_last_8": -MATRIX[0], "v_last_9": -MATRIX[1]}
    np.savez(path := tmp_path / "v.npz", auc_mean=[0.8, 0.7], auc_last=[0.6, 0.9], **numbers, **rows)
    (best,) = import_vectors(path)
    assert (best.layer, best.typical_norm, best.direction.tolist()) == (9, 30, (-MATRIX[1]).tolist())
    (other,) = import_vectors(path, layer=8, pooling="mean")
    assert (other.layer, other.typical_norm, other.direction.tolist()) == (8, None, MATRIX[0].tolist())
    (tmp_path / "v.json").write_text('{"best_layer": 3}')
    with pytest.raises(InputError, match="other layers"):
        import_vectors(path)


def test_exports_overwrite_only_when_asked(sweep, tmp_path):
    (tmp_path / "v.json").write_text("notes")
    (tmp_path / "v.gguf").write_text("notes")
    for export, source, name in (export_course, sweep, "v"), (export_gguf, sweep.vector, "v.gguf"):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(StorageError, match="already exists"):
            export(source, tmp_path / name)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        assert import_vectors(export(source, tmp_path / name, overwrite=True))[0].layer == 1


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("v.pt", lambda path: torch.save(MATRIX[1].bfloat16(), path), {}),
        ("v.pt", lambda path: torch.save(MATRIX, path), {"row": 1}),
        ("v.pt", lambda path: torch.save({3: MATRIX[0], 7: MATRIX[1]}, path), {"key": "7"}),
        ("v.pt", lambda path: torch.save({"decoder.weight": MATRIX.T}, path), {"row": 1}),
        ("v.npy", lambda path: np.save(path, MATRIX[1:2].double()), {}),
        ("v.npz", lambda path: np.savez(path, W_enc=MATRIX.T, W_dec=MATRIX), {"row": 1}),
        ("v.safetensors", lambda path: save_file({"W_dec": MATRIX, "b_dec": -MATRIX[0]}, path), {"row": 1}),
    ],
)
def test_bare_tensors(tmp_path, name, write, options):
    write(path := tmp_path / name)
    (vector,) = import_vectors(path, layer=5, **options)
    assert (vector.layer, vector.direction.tolist()) == (5, MATRIX[1].tolist())
    with pytest.raises(InputError, match="does not say which layer"):
        import_vectors(path, **options)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StorageError, match=f"{name} is truncated"):
        import_vectors(path, layer=5, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name one with key="),
        ({"key": "a"}, "Pick one with row="),
        ({"key": "a", "row": 3}, "rows 0 to 2"),
        ({"key": "ids"}, "no direction"),
        ({"key": "a", "row": 0, "pooling": "mean"}, "pooling= does not apply"),
    ],
)
def test_nothing_is_guessed(tmp_path, options, message):
    torch.save({"a": MATRIX, "ids": torch.arange(4)}, tmp_path / "v.pt")
    with pytest.raises(InputError, match=message):
        import_vectors(tmp_path / "v.pt", layer=1, **options)


def test_python_objects_are_never_unpickled(tmp_path):
    torch.save({"direction": MATRIX[0], "scale": Fraction(1, 2)}, tmp_path / "v.pt")
    np.save(tmp_path / "v.npy", np.array([Fraction(1, 2)]))
    with pytest.raises(InputError, match="never loaded"):
        import_vectors(tmp_path / "v.pt", layer=1)
    with pytest.raises(StorageError, match="Object arrays"):
        import_vectors(tmp_path / "v.npy", layer=1)


def test_truncated_exports_are_named(sweep, tmp_path):
    for path in export_gguf(sweep.vector, tmp_path / "v.gguf"), export_course(sweep, tmp_path / "v"):
        whole = path.read_bytes()
        for size in (0, 10, len(whole) // 2, len(whole) - 8):
            path.write_bytes(whole[:size])
            with pytest.raises(StorageError, match=f"{path.name} is truncated"):
                import_vectors(path)


def test_our_own_files_are_not_read_as_bare_tensors(sweep, tmp_path):
    for path in sweep.save(tmp_path / "sweep.json"), sweep.vector.save(tmp_path / "v.safetensors"):
        (vector,) = import_vectors(path)
        assert (vector.fingerprint, vector.provenance) == (sweep.vector.fingerprint, sweep.provenance)
    (other,) = import_vectors(tmp_path / "sweep.json", layer=2, pooling="mean")
    assert other.fingerprint == sweep.vectors[2, "mean"].fingerprint
