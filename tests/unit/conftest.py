import pytest
import tiny
from hypothesis import settings

from nemo_rlhf.data.chat import Chat

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A tiny model in `model`, and rows for every method."""
    folder = tmp_path_factory.mktemp("files")
    tiny.write_model(folder / "model")
    tiny.write_files(folder)
    return folder


@pytest.fixture(scope="session", params=[tiny.byte_tokenizer, tiny.sentencepiece_tokenizer], ids=["bytes", "pieces"])
def tokenizer(request):
    return request.param()


@pytest.fixture(scope="session")
def chat(tokenizer):
    return Chat(tokenizer, [tokenizer.eos_token_id])
