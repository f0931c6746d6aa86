"""A folder of traces: a manifest of the prompts asked for, and shards of their activations."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mechsteer import storage
from mechsteer.errors import InputError, StorageError
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.storage import PathLike
from mechsteer.traces.shards import KIND, Recording, Shard, Tensors
from mechsteer.traces.trace_set import TraceSet, require_same_recording

MANIFEST = "traces.json"
Entry = tuple[str, Prompt]  # the content key is stored, since hashing would take most of the time to open
_FIX = "Record into another folder, or use the same model and settings."


class TraceStore:
    def __init__(self, folder: Path, recording: Recording) -> None:
        self.folder, self.recording = folder, recording
        self._identity = storage.digest(recording.to_json())
        self._shards: dict[str, Shard] = {}
        self._places: dict[str, tuple[int, int]] = {}

    @classmethod
    def for_writing(cls, folder: PathLike, recording: Recording, prompts: PromptSet) -> TraceStore:
        """Open or create the folder, and add `prompts` to its manifest."""
        folder = Path(folder)
        with storage.lock(folder, "manifest"):
            stored, entries = _contents(folder) or (recording, [])
            require_same_recording(stored, recording, f"The folder {folder}", _FIX)
            _require_same_labels(entries, prompts, folder)
            store = cls(folder, stored)
            store.refresh()
            if store._shards and (code := stored.own_code):
                warnings.warn(
                    f"{folder} holds traces made with your own code ({', '.join(code)}), known only by name. "
                    "If that code has changed since, record into another folder.",
                    stacklevel=3,
                )
            merged = _merged(entries, [(prompt.content_key, prompt) for prompt in prompts])
            body = {"recording": stored.to_json(), "prompts": [(key, p.to_json()) for key, p in merged]}
            storage.write_json(folder / MANIFEST, "traces", body, overwrite=True)
        return store

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def refresh(self) -> None:
        """Take in the shards that have appeared, whichever process wrote them."""
        for path in sorted(path for path in _shard_paths(self.folder) if path.name not in self._shards):
            header = storage.read_header(path, KIND)
            if header["identity"] != self._identity:
                found = Recording.from_json(header["recording"])
                require_same_recording(
                    found, self.recording, f"The shard {path}", "Move it out of the folder."
                )
            for row, key in enumerate(header["keys"]):
                self._places.setdefault(key, (len(self._shards), row))
            self._shards[path.name] = Shard(path)

    def write(self, prompts: Sequence[Prompt], tensors: Tensors) -> None:
        keys = [prompt.content_key for prompt in prompts]
        header = {
            "identity": self._identity,
            "recording": self.recording.to_json(),
            "keys": keys,
            "prompts": [prompt.to_json() for prompt in prompts],
        }
        path = self.folder / f"shard-{storage.digest(keys)}.safetensors"
        storage.write_tensors(path, KIND, header, tensors, overwrite=True)

    def traces(self, prompts: PromptSet, keys: Sequence[str]) -> TraceSet:
        places = np.array([self._places[key] for key in keys], dtype=np.int64).reshape(-1, 2)
        return TraceSet(prompts, self.recording, list(self._shards.values()), places)


def load_traces(path: PathLike) -> TraceSet:
    """Every trace in a folder, in the order recorded. Activations stay on disk until they are used."""
    folder = Path(path).absolute()
    contents = _contents(folder)
    if contents is None:
        raise StorageError(f"There are no traces in {path}. Check the path, or record into it first.")
    store = TraceStore(folder, contents[0])
    store.refresh()
    stored = [(key, prompt) for key, prompt in contents[1] if key in store]
    if len(stored) < len(contents[1]):
        warnings.warn(
            f"{path} is incomplete: it has traces for {len(stored)} of {len(contents[1])} prompts, and those "
            "are no random sample. Run the recording again to finish it.",
            stacklevel=2,
        )
    return store.traces(PromptSet(prompt for _, prompt in stored), [key for key, _ in stored])


def _shard_paths(folder: Path) -> list[Path]:
    """A vector or sweep saved beside the traces is left alone, and so are macOS's "._" files."""
    paths = folder.glob("[!.]*.safetensors")
    return [path for path in paths if path.name.startswith("shard-") or storage.kind_of(path) == KIND]


def _contents(folder: Path) -> tuple[Recording, list[Entry]] | None:
    if (folder / MANIFEST).exists():
        body = storage.read_json(folder / MANIFEST, "traces")
        with storage.reading(folder / MANIFEST, "traces"):
            return Recording.from_json(body["recording"]), [(key, Prompt(**p)) for key, p in body["prompts"]]
    headers = [storage.read_header(path, KIND) for path in sorted(_shard_paths(folder))]
    if not headers:
        return None
    warnings.warn(
        f"{folder} has lost its {MANIFEST}, so the prompts come from its shards: in another order, and each "
        "only once. Restore that file to have them as they were recorded.",
        stacklevel=3,
    )
    entries = {key: Prompt(**p) for h in headers for key, p in zip(h["keys"], h["prompts"], strict=True)}
    return Recording.from_json(headers[0]["recording"]), list(entries.items())


def _merged(old: list[Entry], new: list[Entry]) -> list[Entry]:
    """Known rows keep their place and take their latest category; the others are appended."""
    return list((_by_identity(old) | _by_identity(new)).values())


def _by_identity(entries: list[Entry]) -> dict[tuple[str, str | None, int], Entry]:
    """A row is known by its content, its group, and which repeat of these it is within its list."""
    repeats: Counter[tuple[str, str | None]] = Counter()
    rows = {}
    for key, prompt in entries:
        repeats[key, prompt.group] += 1
        rows[key, prompt.group, repeats[key, prompt.group]] = key, prompt
    return rows


def _require_same_labels(stored: list[Entry], prompts: PromptSet, folder: Path) -> None:
    labels = {prompt.duplicate_key: prompt.label for _, prompt in stored}
    for prompt in prompts if labels else ():
        if (label := labels.get(prompt.duplicate_key, prompt.label)) != prompt.label:
            raise InputError(
                f"The text {prompt.excerpt} has two labels: {label!r} in {folder} and {prompt.label!r} now. "
                "Record it under its stored label, and use traces.relabel."
            )
