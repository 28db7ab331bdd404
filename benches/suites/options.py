"""What every case is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from ..figures import Figure
from ..workload.prompts import Prompt
from ..workload.traces import Request, replay


@dataclass(frozen=True)
class Options:
    trace: list[Request]
    quick: bool

    def prompts(self) -> Iterator[Prompt]:
        return replay(self.trace)

    def scaled(self, amount: int) -> int:
        return max(amount // 8, 1) if self.quick else amount

    def take(self, prompts: Iterator[Prompt], count: int) -> list[Prompt]:
        return list(islice(prompts, self.scaled(count)))


Case = Callable[[Options], Iterator[Figure]]
