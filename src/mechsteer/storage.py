"""Versioned safetensors and JSON files, written atomically."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, overload

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from mechsteer.errors import StorageError

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]
Json = dict[str, Any]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def digest(value: object) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=10).hexdigest()


def require_free(path: PathLike, *, unless: bytes = b"") -> None:
    """Raise if writing to `path` would replace something, other than the same content."""
    path = Path(path)
    size = path.stat().st_size if path.is_file() else 0
    if path.is_dir() or (size and (size != len(unless) or path.read_bytes() != unless)):
        raise StorageError(
            f"{path} already exists. Choose another path, or pass overwrite=True (--overwrite) to replace it."
        )


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an operating-system failure, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. What was stored before is intact; "
            "mend that and run again."
        ) from error


def write_bytes(path: PathLike, content: bytes, *, overwrite: bool = False) -> Path:
    """After a crash at any moment, `path` holds either all of `content` or what it held before."""
    path = Path(path)
    if not overwrite:
        require_free(path, unless=content)
    partial = path.parent / f".mechsteer-{uuid.uuid4().hex}.partial"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_partials(path.parent)
        try:
            with partial.open("wb") as file:
                held = _hold(file, wait=True)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                if not held:  # Windows renames no open file
                    file.close()
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def write_json(path: PathLike, kind: str, body: Json, *, overwrite: bool = False) -> Path:
    return write_bytes(path, stamp(kind, body).encode(), overwrite=overwrite)


def write_csv(path: PathLike, frame: DataFrame, *, overwrite: bool = False) -> Path:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    text = frame.apply(lambda column: column.map(inert)).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    return write_bytes(path, text.encode("utf-8-sig"), overwrite=overwrite)


def read_json(path: PathLike, kind: str) -> Json:
    with reading(path, kind):
        return _checked(path, kind, json.loads(Path(path).read_bytes()))


def write_tensors(
    path: PathLike, kind: str, body: Json, tensors: Mapping[str, Tensor], *, overwrite: bool = False
) -> Path:
    from safetensors.torch import save  # imports torch, which the prompt readers do without

    owned = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return write_bytes(path, save(owned, {"mechsteer": stamp(kind, body)}), overwrite=overwrite)


@contextlib.contextmanager
def open_tensors(path: PathLike, kind: str) -> Iterator[Any]:
    """A lazy safetensors handle; nothing is read until a tensor is asked for."""
    with reading(path, kind):
        file = safe_open(path, framework="pt")
    with file:
        yield file


def read_header(path: PathLike, kind: str) -> Json:
    with reading(path, kind):
        return _checked(path, kind, _header(path))


def write_tree(path: PathLike, kind: str, tree: Json, *, overwrite: bool = False) -> Path:
    """Nested JSON values and tensors. In the header, {"$tensor": name} stands for each tensor."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> Json:
        name = str(len(tensors))
        tensors[name] = tensor
        return {"$tensor": name}

    return write_tensors(
        path, kind, json.loads(json.dumps(tree, default=set_aside)), tensors, overwrite=overwrite
    )


def read_tree(path: PathLike, kind: str) -> Json:
    header = json.dumps(read_header(path, kind))
    with open_tensors(path, kind) as file:
        return json.loads(
            header,
            object_hook=lambda node: file.get_tensor(node["$tensor"]).clone() if "$tensor" in node else node,
        )


def kind_of(path: PathLike) -> str:
    """What a stored file says that it holds."""
    with reading(path, "result"):
        try:
            body = _header(path)
        except SafetensorError:
            body = json.loads(Path(path).read_bytes())
        return str(body["format"]).removeprefix("mechsteer.")


def claim_each(folder: Path, names: Sequence[str]) -> Iterator[tuple[int, contextlib.ExitStack]]:
    """Yield the index of every piece of work with its lock, which the caller releases.

    Processes that share `folder` pass over what another holds and wait for it at the end. A lock dies with
    its process, so the caller checks whether the piece is done and survivors finish a dead worker's share.
    """
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    held_by_others = []
    for index in sorted(range(len(names)), key=lambda index: (index - rank) % world):
        if claim := lock(folder, names[index], wait=False):
            yield index, claim
        else:
            held_by_others.append(index)
    for index in held_by_others:
        yield index, lock(folder, names[index])


@overload
def lock(folder: Path, name: str) -> contextlib.ExitStack: ...
@overload
def lock(folder: Path, name: str, *, wait: bool) -> contextlib.ExitStack | None: ...
def lock(folder: Path, name: str, *, wait: bool = True) -> contextlib.ExitStack | None:
    claim = contextlib.ExitStack()
    with writing(folder), contextlib.suppress(Timeout):
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        claim.enter_context(FileLock(folder / ".locks" / name, -1 if wait else 0, thread_local=False))
        return claim
    return None


def stamp(kind: str, body: Json) -> str:
    """JSON text that says what it is, and in which version of the format."""
    return json.dumps({"format": f"mechsteer.{kind}", "format_version": FORMAT_VERSION, **body})


def unstamp(path: PathLike, kind: str, text: str) -> Json:
    return _checked(path, kind, json.loads(text))


def _clear_partials(folder: Path) -> None:
    """Remove what killed writers left. A live writer holds its file's lock from before the first byte."""
    for partial in folder.glob(".mechsteer-*.partial"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            status = partial.stat()
            if (status.st_size or time.time() - status.st_mtime > 60) and _hold(file, wait=False):
                partial.unlink()


def _hold(file: BinaryIO, *, wait: bool) -> bool:
    """Lock an open file until it is closed, where the system can."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _header(path: PathLike) -> Any:
    with safe_open(path, framework="numpy") as file:
        return json.loads((file.metadata() or {})["mechsteer"])


def _checked(path: PathLike, kind: str, body: Json) -> Json:
    found, version = body.pop("format"), body.pop("format_version")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, newer than this mechsteer reads ({FORMAT_VERSION}). "
            "Upgrade mechsteer to open it."
        )
    if found != f"mechsteer.{kind}":
        raise StorageError(f"{path} holds a {found}, where a mechsteer.{kind} is needed.")
    return body


@contextlib.contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn a failure to make sense of a file into a message that names it."""
    if not Path(path).is_file():
        raise StorageError(f"There is no file at {path}. Check the path.")
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StorageError(
            f"{path} is truncated, damaged or not a mechsteer {kind} file ({error}). "
            "Restore it, or move it away and make it again."
        ) from error
