import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files that cannot be redistributed."""
    folder = os.environ.get("NMCA_TEST_DATA")
    if not folder:
        pytest.skip("NMCA_TEST_DATA does not name the folder of real data")
    return Path(folder)
