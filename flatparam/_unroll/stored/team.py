"""The ranks of a ``StoredRun``, or its one process, and the bars that the first of them shows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ..._ranks import RankGroup
from ..progress import new_bar


class Team(NamedTuple):
    """A ``place`` ends a sentence that starts with "rank 0". It is for the error if the ranks are at different ones."""

    ranks: RankGroup | None
    progress: bool | None

    def gather(self, place: str, value: int) -> list[int]:
        return [value] if self.ranks is None else self.ranks.check_in_sync(place, value)

    def all(self, place: str, condition: bool) -> bool:
        return all(self.gather(place, condition))

    def wait(self, place: str) -> None:
        self.gather(place, 0)

    def sharing_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if self.ranks is None else self.ranks.sharing_errors()

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        with self.sharing_errors(), torch.inference_mode(False), torch.enable_grad():
            yield

    def bar(self, title: str, total: int, done: int = 0) -> Any:
        return new_bar(title, total, self.progress, self.ranks, done)
