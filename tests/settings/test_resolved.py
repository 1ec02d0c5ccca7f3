from mtl_core.settings.resolved import TrunkSpec


def test_trunk_spec_uses_stored_keys():
    stored = {
        "backbone": "test_vit",
        "depth": "token",
        "blocks": 2,
        "tail_start": 4,
        "trunk_precision": "int8",
        "patch_precision": "fp16",
        "image_size": [32, 48],
        "normalise": True,
        "neck": "mlp",
        "neck_width": 256,
    }
    spec = TrunkSpec(**stored | {"image_size": (32, 48)})
    assert spec.to_dict() == stored
    assert TrunkSpec.from_dict(stored) == spec
