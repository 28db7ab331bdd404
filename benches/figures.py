"""A measured figure, its peers' and its target. Less is always better."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)  # in each setting that was tried
    at_least: float | None = None  # a target for the ratio
    aim: float | None = None
    at_most: float | None = None  # a target for our figure itself
    note: str = ""

    @property
    def peer(self) -> float | None:
        return min(self.peers.values(), default=None)

    @property
    def ratio(self) -> float | None:
        """How many times less we need than the peer in its best setting."""
        return None if self.peer is None or self.ours <= 0 else self.peer / self.ours

    @property
    def target(self) -> str:
        goals = [
            f"at least {self.at_least:g}x" if self.at_least else "",
            f"aim {self.aim:g}x" if self.aim else "",
            f"at most {self.at_most:g} {self.unit}" if self.at_most else "",
        ]
        return ", ".join(filter(None, goals))

    @property
    def verdict(self) -> str:
        if self.at_most:
            return "met" if self.ours <= self.at_most else "MISSED"
        if self.ratio is None or not self.target:
            return ""
        if self.at_least and self.ratio < self.at_least:
            return "MISSED"
        if self.aim:
            return "aim met" if self.ratio >= self.aim else "met" if self.at_least else "short of the aim"
        return "met"

    def cells(self) -> list[str]:
        """Name, our figure, the peer's, ratio, target, verdict."""
        return [
            self.name,
            f"{rounded(self.ours)} {self.unit}",
            "" if self.peer is None else f"{rounded(self.peer)} {self.unit}",
            "" if self.ratio is None else f"{rounded(self.ratio)}x",
            self.target,
            "; ".join(filter(None, [self.verdict, self.note])),
        ]


def rounded(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"
