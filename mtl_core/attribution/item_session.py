"""A model with items or inputs as a function of one image, with the rest of its item held fixed."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mtl_core.inference.classifier import ModelOutput
from mtl_core.inference.session import Arrays, OnnxSession
from mtl_core.inference.task import Floats


@dataclass(frozen=True)
class ItemSession:
    """A session whose logits are those of the image's item. `fuse` maps the image's output to them."""

    session: OnnxSession
    fuse: Callable[[ModelOutput], Floats]

    def run(self, *inputs: NDArray[Any]) -> Arrays:
        return self._replace_logits(self.session.run(*inputs))

    def map[T](
        self, preprocess: Callable[[T], Sequence[NDArray[Any]]], items: Iterable[T]
    ) -> Generator[Arrays]:
        yield from map(self._replace_logits, self.session.map(preprocess, items))

    def _replace_logits(self, outputs: Arrays) -> Arrays:
        return [self.fuse(ModelOutput.from_arrays([batch[0] for batch in outputs]))[None], *outputs[1:]]
