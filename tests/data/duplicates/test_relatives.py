from mtl_core.data.duplicates.missing_files import ClusterIds
from mtl_core.data.duplicates.relatives import assign_relation_ids

ONE_SCENE = {f"old{index}": ClusterIds(index, 0) for index in range(40)} | {
    "copy": ClusterIds(3, 0),
    "frame": ClusterIds(40, 0),
}


def test_relation_ids_join_frames_of_scene_in_one_split():
    relation_ids = assign_relation_ids(ONE_SCENE, {f"old{index}": "train" for index in range(40)})
    assert len(set(relation_ids.values())) == 1


def test_relation_ids_join_only_duplicates_of_scene_that_splits_divide():
    split_by_digest = {f"old{index}": "train" if index < 30 else "test" for index in range(40)}
    relation_ids = assign_relation_ids(ONE_SCENE, split_by_digest)
    assert relation_ids["copy"] == relation_ids["old3"]
    assert len(set(relation_ids.values())) == 41


def test_relation_ids_join_frames_of_minor_scene_that_splits_divide():
    other_scenes = {f"other{index}": ClusterIds(100 + index, 100 + index) for index in range(60)}
    split_by_digest = dict.fromkeys([*ONE_SCENE][:40] + [*other_scenes], "train") | {"old0": "test"}
    relation_ids = assign_relation_ids(ONE_SCENE | other_scenes, split_by_digest)
    assert relation_ids["frame"] == relation_ids["old1"]
