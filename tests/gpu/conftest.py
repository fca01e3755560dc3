import pytest

from tests.gpu import inputs, stand_in


@pytest.fixture(autouse=True)
def needs_a_cuda_build():
    if not stand_in.is_available():
        pytest.skip("needs a CUDA build of torch, which `make gpu-rehearsal` installs")


@pytest.fixture(scope="session")
def given(tmp_path_factory):
    """Overrides that give a recipe real inputs."""
    folder = tmp_path_factory.mktemp("inputs")
    text, chats = inputs.write_text(folder / "text.txt"), inputs.write_chats(folder / "chats.jsonl")
    pretrained = f"model.pretrained={inputs.write_pretrained(folder / '8b', 'llama8b')}"
    return {
        "text": [f"data.path={text}", f"data.tokenizer={folder}/8b"],
        "chats": [f"data.path={chats}", pretrained],
        "pretrained": [pretrained],
        "pictures": [f"model.pretrained={inputs.write_gemma3_4b(folder / 'gemma')}"],
    }
