"""Errors that the user can mend."""

import difflib
from collections.abc import Collection


class MechsteerError(Exception):
    """Base of every error that the user can mend. The message names the cause and the fix."""


class InputError(MechsteerError, ValueError):
    """A prompt, file or argument that cannot be used."""


class ModelError(MechsteerError):
    """A model that cannot be loaded, or that misbehaves."""


class MismatchError(MechsteerError):
    """A stored thing that belongs to another model or other settings."""


class StorageError(MechsteerError):
    """A file that cannot be read or written."""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    """Raise unless `value` is one of `choices`, naming them or, when there are many, the nearest."""
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    if len(names) <= 12:
        raise InputError(f"Unknown {what} {value!r}. Choose from: {', '.join(names) or '(none)'}.")
    nearest = difflib.get_close_matches(str(value), names, n=3, cutoff=0)
    raise InputError(f"Unknown {what} {value!r}. The nearest are: {', '.join(nearest)}.")
