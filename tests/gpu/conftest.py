"""`make test-gpu`. One GPU is enough. With REHEARSE=1, the tests that can run on a CPU do, to keep them in order."""

import os

import pytest
import tiny
import torch

from nemo_rlhf.random_model import write_random_model


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available() and not os.environ.get("REHEARSE"):
        pytest.fail("There is no GPU.", pytrace=False)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_random_model(folder / "model")
    tiny.write_files(folder)
    return folder
