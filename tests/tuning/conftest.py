import pytest

import hpc_ops
from hpc_ops.runtime import winners


@pytest.fixture(autouse=True)
def file(tmp_path):
    """The tuning file, in a folder of this test's own."""
    with hpc_ops.settings(tuning_dir=tmp_path):
        yield winners.path()
