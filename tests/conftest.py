"""Fixtures that tests share. A test that changes a model makes its own with `models.build`."""

import models
import pytest

import mechsteer as ms


@pytest.fixture(scope="session")
def tiny():
    """A random Llama, 4 layers by 32, with SmolLM2's tokenizer and chat template."""
    return models.shared().model


@pytest.fixture(scope="session")
def smol():
    return ms.load_model(models.SMOL, device="cpu")


@pytest.fixture(params=models.KINDS, ids="-".join)
def pair(request):
    """Each tiny architecture on each wrapper that loads it."""
    return models.shared(*request.param)


@pytest.fixture(params=models.WRAPPERS)
def llama(request):
    return models.shared("llama", request.param)


@pytest.fixture(params=models.WRAPPERS)
def gpt2(request):
    return models.shared("gpt2", request.param)
