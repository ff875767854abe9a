from functools import partial

import pytest

from megatron_alive.text.tokenizer import Tokenizer
from tests.support.models import save_tokenizer
from tests.support.scripted import play_step


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return partial(play_step, Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"))))
