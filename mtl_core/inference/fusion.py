"""Late fusion: from the outputs for single images, and the table inputs, to the logits of each row.

A task's *sample* is an item if the task is predicted for items, and otherwise an image. Its *variables* are
the constant 1, the encoded inputs and the frozen image features, averaged over the sample's images.
`mtl export` traces the arithmetic here into ONNX nodes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from .decoder import Decoder
from .item_schema import ItemSchema
from .table_encoder import ColumnEncoder, load_column_encoder
from .task import Floats, Indices, Mask

_MAX_IMAGE_FEATURE = 4.0  # The features have unit variance, and a product of outliers would dominate a fit.
BASE_MODEL_NAMES = ("features", "table", "joint")  # on the image features, on the inputs, and on both
# What a task's logits are a weighted sum of. `compute_terms` defines them.
TERM_NAMES = ("mean", *BASE_MODEL_NAMES, "maximum", "sum", "count", "product", "bias")


class Projection(NamedTuple):
    """The affine map from a frozen embedding to the image features."""

    matrix: Floats  # (embedding width, features); empty if the model has no frozen embedding
    offset: Floats


class Samples(NamedTuple):
    """The pooled values of each sample."""

    variables: Floats  # (samples, variables)
    mean_logits: Floats  # (samples, width)
    max_logits: Floats
    image_counts: Floats  # (samples, 1)

    @classmethod
    def from_images(cls, variables: Floats, logits: Floats) -> Self:
        """Make each image a sample."""
        return cls(variables, logits, logits, variables[:, :1])


type Pooling = Callable[[Floats, Floats], Samples]  # from variables and logits to the item of each image


@dataclass(frozen=True)
class PolynomialModel:
    """A linear model on products of three variables. Products of fewer include the constant."""

    monomials: Indices  # (monomials, 3) indices of variables
    weights: Floats  # (monomials, width)

    def predict(self, variables: Floats) -> Floats:
        """Return the (samples, width) logits."""
        logits: Floats = expand_monomials(variables, self.monomials) @ self.weights
        return logits


@dataclass(frozen=True, kw_only=True)
class TaskFusion:
    """The stacked model of one task."""

    prior_logits: Floats  # (width,), the best constant prediction
    base_models: tuple[PolynomialModel, ...]  # in the order of `BASE_MODEL_NAMES`
    count_statistics: tuple[float, float, float]  # the minimum, mean and maximum image count in training
    term_weights: Floats  # (width, terms)

    def predict(self, samples: Samples) -> Floats:
        """Return the (samples, width) logits."""
        logits = self.prior_logits
        for term, weights in zip(self.compute_terms(samples), self.term_weights.T, strict=True):
            logits = logits + term * weights
        return logits

    def compute_terms(self, samples: Samples) -> list[Floats]:
        """Return the values of `TERM_NAMES`, each of which broadcasts to (samples, width)."""
        mean = samples.mean_logits - self.prior_logits
        features, table, joint = (
            model.predict(samples.variables) - self.prior_logits for model in self.base_models
        )
        min_count, mean_count, max_count = self.count_statistics
        count = samples.image_counts.clip(min_count, max_count) / mean_count - 1
        maximum = samples.max_logits - samples.mean_logits
        return [mean, features, table, joint, maximum, count * mean, count, mean * table, np.ones(1)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "prior_logits": self.prior_logits.tolist(),
            "base_models": [
                {"monomials": model.monomials.tolist(), "weights": model.weights.tolist()}
                for model in self.base_models
            ],
            "count_statistics": self.count_statistics,
            "term_weights": self.term_weights.tolist(),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        min_count, mean_count, max_count = stored["count_statistics"]
        return cls(
            prior_logits=np.array(stored["prior_logits"]),
            base_models=tuple(
                PolynomialModel(np.array(model["monomials"]), np.array(model["weights"]))
                for model in stored["base_models"]
            ),
            count_statistics=(min_count, mean_count, max_count),
            term_weights=np.array(stored["term_weights"]),
        )


@dataclass(frozen=True, kw_only=True)
class FusionModel:
    """The stage between the image network and the decoder, in a model with items or inputs."""

    schema: ItemSchema
    encoders: Mapping[str, ColumnEncoder]  # by input column
    projection: Projection
    tasks: Mapping[str, TaskFusion]  # by name; the logits of any other task are left as they are

    def predict(
        self, decoder: Decoder, logits: Floats, embeddings: Floats, inputs: Floats, item_ids: Indices
    ) -> Floats:
        """Return logits in the shape of `logits`. `inputs` is from `parse_columns`, with a row per image."""
        if not len(logits):
            return logits
        sample_ids = np.unique(item_ids, return_inverse=True)[1]

        def pool(variables: Floats, task_logits: Floats) -> Samples:
            return Samples._make(
                values[sample_ids] for values in pool_samples(variables, task_logits, sample_ids)
            )

        return self.fuse_logits(decoder, logits, embeddings, inputs, pool)

    def fuse_logits(
        self, decoder: Decoder, logits: Floats, embeddings: Floats, inputs: Floats, pool: Pooling
    ) -> Floats:
        """Do the work of `predict`, with any implementation of the pooling."""
        variables = self.build_variables(logits, embeddings, inputs)
        outputs = split_task_logits(decoder, logits.astype(np.float64))
        for index, task in enumerate(decoder.tasks):
            if task.name in self.tasks:
                build_samples = pool if task.name in self.schema.item_tasks else Samples.from_images
                outputs[index] = self.tasks[task.name].predict(build_samples(variables, outputs[index]))
        return np.concatenate(outputs, axis=1).astype(np.float32)

    def build_variables(self, logits: Floats, embeddings: Floats, inputs: Floats) -> Floats:
        """Return the (images, variables) matrix. `logits` only gives the constant its number of rows."""
        blocks: list[Floats] = [logits[:, :1].astype(np.float64) * 0 + 1]
        blocks += (encoder.encode(inputs[:, index]) for index, encoder in enumerate(self.encoders.values()))
        if self.projection.matrix.size:
            features = embeddings @ self.projection.matrix + self.projection.offset
            blocks.append(features.clip(-_MAX_IMAGE_FEATURE, _MAX_IMAGE_FEATURE))
        return np.concatenate(blocks, axis=1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "projection": [array.tolist() for array in self.projection],
            "schema": self.schema.to_dict(),
            "encoders": {name: encoder.to_dict() for name, encoder in self.encoders.items()},
            "tasks": {name: task.to_dict() for name, task in self.tasks.items()},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            schema=ItemSchema.from_dict(stored["schema"]),
            encoders={name: load_column_encoder(encoder) for name, encoder in stored["encoders"].items()},
            projection=Projection._make(map(np.array, stored["projection"])),
            tasks={name: TaskFusion.from_dict(task) for name, task in stored["tasks"].items()},
        )


def expand_mask_to_items(mask: Mask, item_ids: Indices) -> Mask:
    """Mask every image of each item that has an image in `mask`."""
    return np.isin(item_ids, item_ids[mask])


def split_task_logits(decoder: Decoder, logits: Floats) -> list[Floats]:
    """Return a view of each task's raw logits, without the hierarchy that `Decoder.split_logits` applies."""
    return np.split(logits, np.cumsum(decoder.output_widths)[:-1].tolist(), axis=1)


def pool_samples(variables: Floats, logits: Floats, sample_ids: Indices) -> Samples:
    """Pool the rows of the images by `sample_ids`, which are numbered from 0 without gaps."""
    order, counts = np.argsort(sample_ids, kind="stable"), np.bincount(sample_ids)
    starts, sorted_logits = counts.cumsum() - counts, logits[order].astype(np.float64)
    return Samples(
        np.add.reduceat(variables[order], starts) / counts[:, None],
        np.add.reduceat(sorted_logits, starts) / counts[:, None],
        np.maximum.reduceat(sorted_logits, starts),
        counts[:, None].astype(np.float64),
    )


def expand_monomials(variables: Floats, monomials: Indices) -> Floats:
    """Return the (samples, monomials) products."""
    first, second, third = monomials.T
    return variables[:, first] * variables[:, second] * variables[:, third]
