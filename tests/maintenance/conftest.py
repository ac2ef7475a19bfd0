"""Tables of both formats, in a local folder or on the cluster."""

import pytest

from tests.lakes import LAKES, DeltaLake, IcebergLake


@pytest.fixture(params=LAKES)
def lake(request, tmp_path):
    return LAKES[request.param](tmp_path)


@pytest.fixture(params=LAKES)
def ceph_lake(request, tmp_path, ceph_location, cluster):
    return LAKES[request.param](tmp_path, ceph_location, cluster)


@pytest.fixture
def iceberg(tmp_path):
    return IcebergLake(tmp_path)


@pytest.fixture
def delta(tmp_path):
    return DeltaLake(tmp_path)
