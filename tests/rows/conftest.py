import pytest

import lakehouse_offload as lo
from tests.lakes import LAKES, numbered


@pytest.fixture(params=LAKES)
def lake(request, tmp_path, cluster):
    """An uncreated table in a local folder, whose handles reach the cluster."""
    return LAKES[request.param](tmp_path, cluster=cluster)


@pytest.fixture
def rows(lake):
    """Rows 0 to 29 in three partitions."""
    lake.create(numbered(0, 30), ["part"])
    return lo.enable_rows(lake.offloaded(), ["id"], objects=3)
