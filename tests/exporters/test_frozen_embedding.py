"""The frozen embedding, which must not depend on the labels."""

import mlflow
import numpy as np
import pytest
from mlflow.exceptions import MlflowException

import mtl_core
from mtl_core import MtlError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("depth", ["token", "neck"])
def test_frozen_embedding_is_equal_for_models_of_different_tasks(client, shapes, minimal_options, depth):
    paths, params = sorted(shapes.parent.glob("images/*"))[:4], {"embedding": True, "frozen_embedding": True}
    first, second = (
        mtl_core.train(shapes, tasks=task, name=task, **minimal_options | {"depth": depth}).model_uri
        for task in ("colour", "shape")
    )

    served = mlflow.pyfunc.load_model(first).predict(paths, params)
    predicted = mtl_core.predict(second, paths, **params)

    assert list(served.frozen_embedding) == list(predicted.frozen_embedding)
    assert list(served.embedding) != list(predicted.embedding)
    assert np.linalg.norm(list(served.frozen_embedding), axis=1) == pytest.approx(1, abs=1e-5)
    assert len(set(map(tuple, served.frozen_embedding))) == len(paths)


def test_frozen_embedding_is_refused_for_fine_tuned_model(client, shapes, minimal_options):
    model_uri = mtl_core.train(shapes, **minimal_options | {"depth": "partial"}).model_uri
    path = shapes.parent / "images" / "000.png"
    with pytest.raises(MtlError, match="frozen_embedding"):
        mtl_core.predict(model_uri, path, frozen_embedding=True)
    with pytest.raises(MlflowException, match="frozen_embedding"):
        mlflow.pyfunc.load_model(model_uri).predict([path], {"frozen_embedding": True})
