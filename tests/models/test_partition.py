import pytest

from mtl_core.errors import MtlError
from mtl_core.models.partition import BackbonePartition


@pytest.fixture
def get_cache_key(create_partition):
    def get(**options):
        partition: BackbonePartition = create_partition(**options)
        return partition.cache_key

    return get


def test_cache_key_depends_on_every_setting_that_affects_features(get_cache_key):
    variants = [
        {},
        {"trunk_precision": "int8"},
        {"patch_precision": "fp16"},
        {"image_size": "48x64"},
        {"image_size": 32},
        {"normalise": False},
        {"depth": "neck"},
        {"pretrained": False, "depth": "token"},
    ]
    assert len({get_cache_key(**options) for options in variants}) == len(variants)


def test_cache_key_is_independent_of_tail(get_cache_key):
    assert get_cache_key(blocks=1) == get_cache_key(tail_start=2) == get_cache_key()
    assert get_cache_key(depth="neck", neck_width=8) == get_cache_key(depth="neck")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"depth": "neck", "trunk_precision": "int8"}, r"int8.*token.*neck.*--trunk-precision fp32"),
        ({"depth": "partial", "blocks": 6}, r"blocks.* 6.* 5.*--depth full"),
        ({"tail_start": 5}, r"tail_start.* 5.* 4.*--blocks"),
    ],
)
def test_invalid_partition_error_gives_setting_and_limit(create_partition, options, pattern):
    with pytest.raises(MtlError, match=pattern):
        create_partition(**options)
