"""Resolves the conductor's settings from every place where a coordinator's file may keep them."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from kvconductor.config.models import AffinityConfig, ConductorConfig, is_pattern
from kvconductor.errors import InvalidInputError

_COORDINATOR = "motor_coordinator_config"
_SECTION = "kv_conductor_config"
_DEPRECATED_SECTION = "prefill_kv_event_config"
_DEPRECATED_KEYS = (
    "conductor_service",
    "http_server_port",
    "engine_type",
    "model_path",
    "block_size",
    "endpoint",
    "replay_endpoint",
    "re_register_interval_sec",
)
_KEYS = (*ConductorConfig.model_fields, "xpu_endpoint")
_PATTERN_KEYS = ("npu_endpoint", "cpu_endpoint", "disk_endpoint", "endpoint", "replay_endpoint")


@dataclass(frozen=True)
class Migration:
    """What a coordinator's file comes to."""

    config: ConductorConfig
    affinity: AffinityConfig
    notices: list[str]
    document: dict[str, Any]
    """The whole file with `config` in its current place, and without the deprecated section."""


class _Setting(NamedTuple):
    key: str
    value: Any

    @property
    def is_set(self) -> bool:
        """Null, 0 and "" leave a key to the next source. `false` and `[]` are mistakes, not blanks."""
        return self.value is False or self.value not in (None, 0, "0", "")


@dataclass(frozen=True)
class _Section:
    """A JSON object that knows its own key, so that a message can name it."""

    prefix: str
    values: Mapping[str, Any]

    def __getitem__(self, name: str) -> _Setting:
        return _Setting(self.prefix + name, self.values.get(name))

    def child(self, name: str) -> _Section:
        key, value = self[name]
        if value is not None and not isinstance(value, Mapping):
            raise InvalidInputError(f"{key}: expected an object, got {_show(value)}")
        return _Section(f"{key}.", value or {})


def migrate(document: Mapping[str, Any]) -> Migration:
    """Resolves a parsed coordinator file, which stays as it is. A wrong value raises InvalidInputError."""
    if not isinstance(document, Mapping):
        raise InvalidInputError(f"expected a JSON object at the top level, got {_show(document)}")
    top = _Section("", document)
    coordinator = top.child(_COORDINATOR) if _COORDINATOR in document else top
    scheduler = coordinator.child("scheduler_config")
    nested, outer = scheduler.child(_SECTION), top.child(_SECTION)
    deprecated = coordinator.child(_DEPRECATED_SECTION)
    _check_agreement(nested["identity_mode"], outer["identity_mode"])

    found: dict[str, _Setting] = {}
    for source in (
        {name: nested[name] for name in _KEYS},
        {name: outer[name] for name in _KEYS},
        {name: deprecated[name] for name in _DEPRECATED_KEYS},
        _engine_settings(top),
    ):
        found = {name: setting for name, setting in source.items() if setting.is_set} | found
    if nested["conductor_service"].value == "":
        # Written out, an empty service turns the conductor off whatever the environment says.
        found.setdefault("conductor_service", nested["conductor_service"])

    notices = list(_ignored_keys(nested, outer, deprecated))
    if _DEPRECATED_SECTION in coordinator.values:
        key = coordinator[_DEPRECATED_SECTION].key
        notices.insert(0, f"{key} is deprecated; its settings belong in {scheduler[_SECTION].key}")
    if alias := found.pop("xpu_endpoint", None):
        used = found.setdefault("npu_endpoint", alias) is alias
        notices.append(
            f"{alias.key} is deprecated; npu_endpoint {'takes' if used else 'overrides'} its value"
        )
    config = _validated(ConductorConfig, found)
    notices += _advice(config, found)
    return Migration(config, _affinity(scheduler), notices, _updated(document, config))


def _engine_settings(top: _Section) -> dict[str, _Setting]:
    prefill = "motor_engine_prefill_config"
    section = top.child(prefill if top[prefill].value is not None else "motor_engine_union_config")
    engine = section.child("engine_config")
    if not isinstance(engine["kv-events-config"].value, Mapping):
        return {}
    events = engine.child("kv-events-config")
    # vLLM's names come first, then SGLang's.
    block_sizes = engine["block-size"], engine["page-size"], engine["page_size"]
    paths = engine["model"], engine["model-path"], engine["model_path"]
    return {
        "endpoint": events["endpoint"],
        "replay_endpoint": events["replay_endpoint"],
        "block_size": _first_set(block_sizes) or block_sizes[0],
        "model_path": _first_set(paths) or section.child("model_config")["model_path"],
    }


def _first_set(settings: tuple[_Setting, ...]) -> _Setting | None:
    return next((setting for setting in settings if setting.is_set), None)


def _affinity(scheduler: _Section) -> AffinityConfig:
    nested = scheduler.child("kv_affinity")
    names = AffinityConfig.model_fields
    # The threshold is newer than the flat spelling, and never had one.
    flat = [(name, scheduler[f"kv_affinity_{name}"]) for name in names if name != "hit_rate_threshold"]
    settings = flat + [(name, nested[name]) for name in names]
    return _validated(AffinityConfig, {name: found for name, found in settings if found.value is not None})


def _check_agreement(first: _Setting, second: _Setting) -> None:
    if first.is_set and second.is_set and first.value != second.value:
        raise InvalidInputError(
            f"{first.key} is {_show(first.value)} but {second.key} is {_show(second.value)}; they must agree"
        )


def _validated[Model: BaseModel](model: type[Model], found: Mapping[str, _Setting]) -> Model:
    try:
        return model.model_validate({name: setting.value for name, setting in found.items()})
    except ValidationError as error:
        problems = {found[str(problem["loc"][0])].key: problem for problem in error.errors()}
        raise InvalidInputError(
            "; ".join(
                f"{key}: {problem['msg'].removeprefix('Value error, ')}, got {_show(problem['input'])}"
                for key, problem in problems.items()
            )
        ) from None


def _ignored_keys(nested: _Section, outer: _Section, deprecated: _Section) -> Iterator[str]:
    for section, known in ((nested, _KEYS), (outer, _KEYS), (deprecated, _DEPRECATED_KEYS)):
        for name in section.values:
            if name not in known:
                yield f"{section[name].key} is not read from there, and is left out"


def _advice(config: ConductorConfig, found: Mapping[str, _Setting]) -> Iterator[str]:
    for name in _PATTERN_KEYS:
        if name in found and not is_pattern(getattr(config, name)):
            yield f"{found[name].key} yields no URL: it must hold '*:' once, as in tcp://*:5557"
    if (config.npu_endpoint or config.endpoint) and config.re_register_interval_sec <= 0:
        yield "re_register_interval_sec is not positive, so MindIE-Motor may not repair its registrations"


def _updated(document: Mapping[str, Any], config: ConductorConfig) -> dict[str, Any]:
    updated = copy.deepcopy(dict(document))
    coordinator = _object_at(updated, _COORDINATOR) if _COORDINATOR in updated else updated
    coordinator.pop(_DEPRECATED_SECTION, None)
    section = _object_at(_object_at(coordinator, "scheduler_config"), _SECTION)
    section.pop("xpu_endpoint", None)
    # A service that came from this process's environment must stay the deployment's to set.
    section.update(config.model_dump(exclude={"conductor_service"} - config.model_fields_set))
    return updated


def _object_at(parent: dict[str, Any], name: str) -> dict[str, Any]:
    child = parent[name] = dict(parent.get(name) or {})
    return child


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:80]
