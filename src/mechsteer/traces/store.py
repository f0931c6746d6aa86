"""A folder of traces: a manifest of the prompts asked for, and shards of their activations."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mechsteer import storage
from mechsteer.errors import InputError, StorageError
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.storage import Json, PathLike
from mechsteer.traces.shards import KIND, Recording, Shard, Tensors
from mechsteer.traces.trace_set import TraceSet, require_same_recording

MANIFEST = "traces.json"
Entry = tuple[str, Json]  # a prompt's content key, and the prompt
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
            store = cls(folder, stored)
            store.refresh()
            merged = _merged(entries, [(prompt.content_key, prompt.to_json()) for prompt in prompts], folder)
            body = {"recording": stored.to_json(), "prompts": merged}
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
    return store.traces(PromptSet(Prompt(**prompt) for _, prompt in stored), [key for key, _ in stored])


def _shard_paths(folder: Path) -> list[Path]:
    # Names that begin with a dot are the operating system's, such as macOS's "._" files.
    return list(folder.glob("[!.]*.safetensors"))


def _contents(folder: Path) -> tuple[Recording, list[Entry]] | None:
    if (folder / MANIFEST).exists():
        body = storage.read_json(folder / MANIFEST, "traces")
        return Recording.from_json(body["recording"]), [(key, prompt) for key, prompt in body["prompts"]]
    headers = [storage.read_header(path, KIND) for path in sorted(_shard_paths(folder))]
    entries = {key: prompt for h in headers for key, prompt in zip(h["keys"], h["prompts"], strict=True)}
    return (Recording.from_json(headers[0]["recording"]), list(entries.items())) if headers else None


def _merged(old: list[Entry], new: list[Entry], folder: Path) -> list[Entry]:
    """Append what the folder has not been asked for. A known prompt takes its new category and group."""
    known, latest = dict(old), dict(new)
    for key in known.keys() & latest.keys():
        if known[key]["label"] != latest[key]["label"]:
            raise InputError(
                f"The text {Prompt(**known[key]).excerpt} has two labels: {known[key]['label']!r} in "
                f"{folder} and {latest[key]['label']!r} now. Record it under its stored label, and use "
                "traces.relabel."
            )
    kept = [
        (key, prompt | latest[key] if latest.get(key, known[key]) != known[key] else prompt)
        for key, prompt in old
    ]
    return kept + [(key, prompt) for key, prompt in new if key not in known]
