import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real tasks and fixtures, which is not part of the repository."""
    folder = os.environ.get("RAREBOX_TEST_DATA")
    if not folder:
        pytest.skip("RAREBOX_TEST_DATA is not set")
    return Path(folder).resolve()
