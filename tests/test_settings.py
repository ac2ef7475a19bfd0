import pytest

import lakehouse_offload as lo
from lakehouse_offload.settings import Settings


def test_properties_are_taken_as_people_type_them():
    given = {"Offload.Mode ": " ALWAYS", "offload.window": 4, "offload.pool": "", "s3.region": "x"}
    assert Settings().updated(given) == Settings(mode="always", window=4)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"offload.mdoe": "auto"}, "did you mean 'offload.mode'"),
        ({"ofload.mode": "auto"}, "did you mean 'offload.mode'"),
        ({"offload_ceph_conf": "x"}, "did you mean 'offload.ceph.conf'"),
        ({"offload.mode": "alwys"}, "use 'auto', 'always' or 'never'"),
        ({"offload.window": "0"}, "from 1 to 256"),
        ({"offload.timeout": "5s"}, "whole number"),
    ],
)
def test_a_misspelt_key_or_value_is_named(properties, message):
    with pytest.raises(lo.OffloadError, match=message):
        Settings().updated(properties)
