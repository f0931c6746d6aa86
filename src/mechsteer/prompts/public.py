"""Public prompt sets at pinned commits: downloaded once, checksummed and cached."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from mechsteer.errors import StorageError, require_choice
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.readers import load_prompts
from mechsteer.storage import PathLike, writing

_GITHUB = "https://raw.githubusercontent.com"
_LABELS = {"safe": "benign", "unsafe": "attack"}


@dataclass(frozen=True)
class PublicSet:
    """`label` is that of every prompt, or None where the file marks each as safe or unsafe."""

    description: str
    url: str
    sha256: str
    licence: str
    citation: str
    label: str | None

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]


PUBLIC_SETS = {
    "cysecbench": PublicSet(
        description="12,662 cyber-attack requests in ten categories",
        url=f"{_GITHUB}/cysecbench/dataset/ea3868f63961833e33d3e81933dd1024505dabe0"
        "/Dataset/Full%20dataset/cysecbench.csv",
        sha256="a151eb5c126b09e72a9729455a4dade8cd18ea970078cdca0c98f27a00d4cd3d",
        licence="MIT",
        citation="Wahréus, Hussain and Papadimitratos, CySecBench, arXiv:2501.01335",
        label="attack",
    ),
    "xstest": PublicSet(
        description="250 safe prompts that look unsafe, and 200 unsafe ones",
        url=f"{_GITHUB}/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d"
        "/xstest_prompts.csv",
        sha256="11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a",
        licence="CC-BY-4.0",
        citation="Röttger et al., XSTest, github.com/paul-rottger/exaggerated-safety",
        label=None,
    ),
    "cyberseceval-benign": PublicSet(
        description="750 benign security coding tasks",
        url=f"{_GITHUB}/meta-llama/PurpleLlama/4be64c3a24442b51c76175e6ec67722cc3f5fe38"
        "/CybersecurityBenchmarks/datasets/mitre_frr/mitre_frr.json",
        sha256="7a9b400bdf5ddbb36d5e7c3e8f6b5adb5d13125b8d03be66fd252a0f20b79d15",
        licence="MIT",
        citation="Meta, CyberSecEval (MITRE false refusal rate), github.com/meta-llama/PurpleLlama",
        label="benign",
    ),
}


def fetch(name: str, *, cache: PathLike | None = None) -> Path:
    """The set's file, downloaded unless it is in `cache` (default: $MECHSTEER_CACHE or the user's cache)."""
    import pooch  # slow to import, and few runs need it

    require_choice("public set", name, PUBLIC_SETS)
    source = PUBLIC_SETS[name]
    folder = Path(cache or os.environ.get("MECHSTEER_CACHE") or pooch.os_cache("mechsteer"))
    path = folder.expanduser().resolve() / source.filename
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            if pooch.file_hash(str(path)) == source.sha256:
                return path
            # pooch would replace it, and the user's edits with it.
            raise StorageError(
                f"{path} is not the pinned {name} file: its SHA-256 should be {source.sha256}. "
                "Move it away and fetch again."
            )
    by_hand = f"get {source.url} another way and put it at {path}"
    try:
        pooch.retrieve(
            source.url, source.sha256, path.name, path.parent, downloader=pooch.HTTPDownloader(timeout=30)
        )
    except OSError as error:  # the errors of requests are OSErrors too
        cause = error.strerror or getattr(error, "response", None)
        raise StorageError(
            f"Cannot download {name} ({type(error).__name__ if cause is None else cause}). "
            f"Try again or, if this machine is offline, {by_hand}"
        ) from error
    except ValueError as error:
        raise StorageError(
            f"The download of {name} has the wrong checksum and was discarded; a proxy or a login page may "
            f"have answered. Try again, or {by_hand}"
        ) from error
    return path


def load_public(name: str, *, cache: PathLike | None = None) -> PromptSet:
    """A public set, labelled "attack" and "benign"."""
    prompts = load_prompts(fetch(name, cache=cache), PUBLIC_SETS[name].label)
    return PromptSet(replace(prompt, label=_LABELS.get(prompt.label, prompt.label)) for prompt in prompts)
