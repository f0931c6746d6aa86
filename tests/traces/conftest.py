import pytest

from mechsteer.runtime.runner import Runner
from mechsteer.traces import logger


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(logger, "_SHARD_PROMPTS", 4)


@pytest.fixture
def computed(monkeypatch):
    """The text of every prompt that the model is run on."""
    texts, read = [], Runner.read

    def counting(self, rows, *arguments):
        texts.extend(filter(None, map(self.encoder.text_of, rows)))  # a trial run has no text
        return read(self, rows, *arguments)

    monkeypatch.setattr(Runner, "read", counting)
    return texts
