import itertools
import json
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import mlflow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlflow.store.artifact.utils.models import _parse_model_uri
from mlflow.utils.validation import _validate_model_name
from sqlalchemy import Engine, event

from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.tracking import store
from mtl_core.tracking.model_names import sanitize_model_name
from mtl_core.tracking.registry import (
    find_version,
    get_champion,
    promote_version,
    register_model,
    validate_model_name,
)
from mtl_core.tracking.versions import Version

MODEL_NAME = "Tiere (größer)"
TASKS = (Task("colour", ("red", "grün", "blue")), Task("shade", ("007", "NA")))
SCORES = {"val": {"colour": {"accuracy": 0.975, "interval": [0.91, 0.99]}}, "test": None}
MODEL_DESCRIPTION = "A model of colours."


@pytest.fixture
def logged_model(client):
    """A logged model without files, which the registry never reads."""
    return client.create_logged_model("0", "model")


@pytest.fixture
def create_run_id(client):
    return lambda: client.create_run("0").info.run_id


@pytest.fixture
def add_version(logged_model, create_run_id):
    def add(run_id=None, tasks=TASKS, name=MODEL_NAME, **options):
        return register_model(
            logged_model.model_uri,
            name=name,
            run_id=run_id or create_run_id(),
            tasks=tasks,
            scores=SCORES,
            description=MODEL_DESCRIPTION,
            **options,
        )

    return add


@pytest.fixture
def _no_retry_delay(monkeypatch):
    monkeypatch.setattr(store, "_RETRY_DELAYS", (0, 0))


def get_aliases(name=MODEL_NAME):
    aliases = mlflow.MlflowClient().get_registered_model(name).aliases
    return {alias: int(number) for alias, number in aliases.items()}


@contextmanager
def intercept_sql(callback):
    def handle_event(connection, cursor, statement, *_):
        callback(statement)

    event.listen(Engine, "before_cursor_execute", handle_event)
    try:
        yield
    finally:
        event.remove(Engine, "before_cursor_execute", handle_event)


def test_first_version_is_champion_until_promotion(add_version, logged_model, client):
    assert get_champion(MODEL_NAME) is None
    first, _, third = add_version(), add_version(), add_version()
    assert first == get_champion(MODEL_NAME) == Version(MODEL_NAME, 1, f"models:/{MODEL_NAME}/1", "champion")
    assert get_aliases() == {"champion": 1, "challenger": 3}
    assert promote_version(third) == get_champion(MODEL_NAME)
    assert get_aliases() == {"champion": 3}
    assert _parse_model_uri(third.uri).name == MODEL_NAME
    assert client.get_model_version_download_uri(MODEL_NAME, "3") == logged_model.artifact_location


def test_explicit_alias_replaces_default_and_invalid_alias_is_rejected(add_version):
    assert add_version(alias="staging").alias == "staging"
    for alias in "latest", "Latest", "v2", "", "a b", "a\n":
        with pytest.raises(MtlError, match=f"^{re.escape(repr(alias))}.*alias"):
            add_version(alias=alias)
    assert add_version().number == 2
    assert get_aliases() == {"staging": 1, "challenger": 2}


def test_undeployable_version_gets_only_explicit_alias(add_version):
    assert add_version(deployable=False).alias is None
    assert add_version(deployable=False, alias="review").alias == "review"
    aliases = [add_version(deployable=deployable).alias for deployable in (True, True, False)]
    assert aliases == ["champion", "challenger", None]
    assert get_aliases() == {"review": 2, "champion": 3, "challenger": 4}


def test_synthetic_version_is_rejected_once_real_version_exists(add_version, client):
    synthetic_version = add_version(synthetic=True)
    assert (synthetic_version.alias, add_version(synthetic=True).alias) == ("champion", "challenger")
    assert add_version().alias == "champion"
    for operation in (
        lambda: validate_model_name(MODEL_NAME, TASKS, synthetic=True),
        lambda: add_version(synthetic=True, alias="champion"),
        lambda: promote_version(synthetic_version),
    ):
        with pytest.raises(MtlError, match="--data"):
            operation()
    assert get_champion(MODEL_NAME).number == len(client.search_model_versions()) == 3


def test_repeated_registration_moves_no_alias(add_version, create_run_id):
    run_ids = create_run_id(), create_run_id()
    assert find_version(MODEL_NAME, run_ids[0]) is None
    add_version(run_ids[0])
    promote_version(add_version(run_ids[1]))
    for run_id in run_ids:
        assert add_version(run_id) == find_version(MODEL_NAME, run_id)
    assert get_aliases() == {"champion": 2}
    assert add_version(run_ids[0], alias="old") == Version(MODEL_NAME, 1, f"models:/{MODEL_NAME}/1", "old")


def test_registration_killed_at_any_write_is_completed_by_next_call(add_version, client, create_run_id):
    class Killed(BaseException):
        pass

    def kill_at_write(statement):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")) and next(write_indices) == kill_index:
            raise Killed

    for kill_index in itertools.count():
        name, run_id, write_indices = uuid.uuid4().hex, create_run_id(), itertools.count()
        try:
            with intercept_sql(kill_at_write):
                add_version(run_id, name=name)
            break
        except Killed:
            assert find_version(name, run_id) is None, kill_index
        add_version(run_id, name=name)
        assert len(client.search_model_versions(f"name = '{name}'")) == 1
        assert get_aliases(name) == {"champion": 1}
    assert kill_index >= 4


@pytest.mark.parametrize("undeployable_count", [0, 1])
def test_concurrent_registrations_create_one_version_per_run_and_one_champion(
    add_version, client, create_run_id, undeployable_count
):
    for _ in range(undeployable_count):
        add_version(deployable=False)
    run_ids = [create_run_id(), create_run_id()]
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(add_version, run_ids * 2))
    numbers = sorted(int(version.version) for version in client.search_model_versions())[undeployable_count:]
    assert numbers == sorted({version.number for version in versions})
    assert get_aliases() == dict(zip(("champion", "challenger"), numbers, strict=True))


def test_version_records_run_scores_and_chunked_labels(add_version, client, create_run_id):
    labels = ("<img src=x>\n\n# [a](b)", "x\r# y", *(f"étiquette {index}" for index in range(9000)))
    run_id = create_run_id()
    add_version(run_id, (Task("colour", labels),))
    version = client.get_model_version(MODEL_NAME, "1")
    assert (version.run_id, version.description) == (run_id, MODEL_DESCRIPTION)
    assert json.loads(version.tags["mtl.scores"]) == SCORES
    continuation = "".join(version.tags.get(f"mtl.labels.{index}", "") for index in range(1, 99))
    assert json.loads(version.tags["mtl.labels"] + continuation) == {"colour": list(labels)}


def test_logged_model_lists_each_version_once(add_version, client, logged_model, create_run_id):
    run_id = create_run_id()
    for name in MODEL_NAME, MODEL_NAME, "other":
        add_version(run_id, name=name)
    entries = json.loads(client.get_logged_model(logged_model.model_id).tags["mlflow.modelVersions"])
    assert entries == [{"name": MODEL_NAME, "version": "1"}, {"name": "other", "version": "1"}]


@pytest.mark.usefixtures("_no_retry_delay")
def test_promotion_succeeds_when_challenger_cleanup_fails(add_version, capfd):
    has_champion_moved = False

    def fail_after_move(statement):
        nonlocal has_champion_moved
        if has_champion_moved and "registered_model_aliases" in statement:
            if not statement.startswith("SELECT"):
                raise OSError("disk failure")
        elif statement.startswith("UPDATE registered_model_aliases"):
            has_champion_moved = True

    add_version()
    challenger = add_version()
    with intercept_sql(fail_after_move):
        assert promote_version(challenger) == get_champion(MODEL_NAME)
    assert re.search("@champion.*@challenger.*disk failure", capfd.readouterr().err)
    promote_version(challenger)
    assert get_aliases() == {"champion": 2}


def test_name_with_different_tasks_is_rejected(add_version):
    add_version()
    validate_model_name(MODEL_NAME, TASKS[::-1])
    with pytest.raises(MtlError, match=r"colour, shade.*--name"):
        validate_model_name(MODEL_NAME, TASKS[:1])
    with pytest.raises(MtlError, match="--name"):
        add_version(tasks=TASKS[:1])


def test_name_of_third_party_model_is_rejected(client, logged_model):
    client.create_registered_model(MODEL_NAME)
    client.create_model_version(MODEL_NAME, logged_model.model_uri)
    with pytest.raises(MtlError, match=r"mtl-core.*--name"):
        validate_model_name(MODEL_NAME, TASKS[:1])


def test_format_1_version_is_read_as_multiclass(add_version, client, logged_model):
    client.create_registered_model(MODEL_NAME)
    tags = {"mtl.tasks": '["colour", "shade"]', "mtl.scores": '{"synthetic": true}', "mtl.registered": "true"}
    client.create_model_version(MODEL_NAME, logged_model.model_uri, tags=tags)
    client.set_registered_model_alias(MODEL_NAME, "champion", "1")
    validate_model_name(MODEL_NAME, TASKS, synthetic=True)
    validate_model_name(MODEL_NAME, TASKS)
    with pytest.raises(MtlError, match=r"shade:label.*shade:set.*shade:label in --tasks"):
        add_version(tasks=(TASKS[0], Task("shade", ("007", "NA"), "set")))
    assert add_version().alias == "champion"


def test_name_validation_leaves_registry_unchanged(add_version, client):
    add_version()
    expected_tags = {model.name: model.tags for model in client.search_registered_models()}
    validate_model_name(MODEL_NAME, TASKS)
    validate_model_name("never trained", TASKS[:1])
    assert {model.name: model.tags for model in client.search_registered_models()} == expected_tags


def test_name_validation_deletes_no_model(client, empty_database, tmp_path, monkeypatch):
    statements = []
    with intercept_sql(statements.append):
        validate_model_name("same file", TASKS[:1])
        registry_path = shutil.copy(empty_database, tmp_path / "registry.db")
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{registry_path.as_posix()}")
        validate_model_name("separate file", TASKS[:1])
    assert [model.name for model in mlflow.search_registered_models()] == ["separate file"]
    assert not [statement for statement in statements if statement.startswith("DELETE")]


@pytest.mark.usefixtures("_no_retry_delay")
def test_read_only_registry_is_rejected(add_version, client, monkeypatch):
    add_version()
    path = Path(client.tracking_uri.removeprefix("sqlite:///"))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///file:{path.as_posix()}?mode=ro&uri=true")
    for name in MODEL_NAME, "never trained":
        with pytest.raises(MtlError, match=r"(?s)readonly.*writable"):
            validate_model_name(name, TASKS)


@pytest.mark.parametrize("name", ["", " ", "a/b", "a:b", "a@b", "a?b", "..", "it's", "a\nb", "a ", "a" * 300])
def test_invalid_name_is_rejected(name):
    with pytest.raises(MtlError, match=f"^{re.escape(repr(name))}.*1 to 200"):
        validate_model_name(name, TASKS[:1])


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(st.sampled_from("./:@?#% \t\\a") | st.characters()))
def test_sanitized_name_is_valid_and_round_trips_through_uri(text):
    name = sanitize_model_name(text)
    _validate_model_name(name)
    assert sanitize_model_name(name) == name
    assert _parse_model_uri(f"models:/{name}@champion").name == name
