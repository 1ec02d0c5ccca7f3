from mtl_core.evaluation.label_mapping import infer_label_mapping, translate_cells
from mtl_core.inference.task import Task


def test_label_mapping_matches_respelled_labels_only():
    new_task, old_task = Task("x", ("Cat", "dog", "scarlet")), Task("x", ("cat", "dog", "red"))
    assert infer_label_mapping(new_task, old_task) == {"Cat": "cat"}


def test_respelled_tag_is_translated_within_its_set():
    new_task, old_task = Task("x", ("Cat", "dog"), "set"), Task("x", ("cat", "dog"), "set")
    _, old_cells = translate_cells(['["Cat", "dog"]', "[]", ""], new_task, old_task)
    assert old_cells == ['["cat", "dog"]', "[]", ""]
