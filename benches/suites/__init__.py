"""Every case, by its name: the suite, a dot, and the rest."""

from . import core, gateway, headline, render, routing, scale, tiered, wide
from .options import Case

CASES: dict[str, Case] = {
    f"{suite.__name__.rpartition('.')[2]}.{name}": case
    for suite in (headline, tiered, scale, wide, core, routing, render, gateway)
    for name, case in suite.CASES.items()
}
