import json

import pytest


@pytest.fixture
def read(alive, tmp_path, monkeypatch):
    """`alive corpus`: the documents, or the errors if it refuses."""
    monkeypatch.chdir(tmp_path)

    def documents(name, content=None, *settings, status=0):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found, output, errors = alive("corpus", name, *settings)
        assert found == status, errors
        return errors if status else [json.loads(line)["text"] for line in output.split("\n")[:-1]]

    return documents
