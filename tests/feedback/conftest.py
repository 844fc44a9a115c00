import pytest

from standins import TOY
from standins.generate import SIZES, generate


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`tiny` with half the layers and the toy's vocabulary: it has every mechanism, and is checked in seconds."""
    size = SIZES["tiny"] | dict(layers=4)
    return generate(size, tmp_path_factory.mktemp("small"), tokenizer_file=TOY / "tokenizer.json")
