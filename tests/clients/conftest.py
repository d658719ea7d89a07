import pytest

from support.mesh import SMOLVLM, serve


@pytest.fixture(scope="session")
def smolvlm():
    """Other people's clients send no `detail`, and one tile is enough for a disc."""
    with serve(SMOLVLM, "--max-image-tiles 1") as api:
        yield api
