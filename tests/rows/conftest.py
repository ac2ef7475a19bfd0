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


@pytest.fixture
def concurrent_for(monkeypatch):
    """Set how many milliseconds apart writes may be and still count as concurrent."""

    def set_to(millis):
        for module in ("definition", "overruling"):
            monkeypatch.setattr(f"lakehouse_offload.rowstore.{module}.CONCURRENT_MS", millis)
        monkeypatch.setattr("lakehouse_offload.rows.table._FRESH_SECONDS", 0)

    return set_to
