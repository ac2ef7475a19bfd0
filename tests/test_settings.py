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


def test_keys_may_be_nested_and_none_is_no_value():
    given = {"offload": {"mode": "never", "window": 2}, "offload.window": 3, "offload.pool": None}
    assert Settings().updated(given) == Settings(mode="never", window=3)


def test_properties_in_the_wrong_place_are_refused(tmp_path):
    with pytest.raises(lo.InvalidInputError, match="properties are a dict"):
        lo.open_parquet(tmp_path, "always")
    with pytest.raises(lo.InvalidInputError, match="pass it in `properties`"):
        lo.DeltaTable(tmp_path, storage_options={"offload.mode": "always"})
