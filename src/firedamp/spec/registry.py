"""Keeps the implementations of one seam by name. Built-in ones register exactly as a plug-in's do."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

from firedamp.spec.errors import InputError

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Maps names to implementations. On first use it imports each module of `package`, where built-in ones are."""

    def __init__(self, what: str, package: str) -> None:
        self.what = what
        self._package = package
        self._is_loaded = False
        self._by_name: dict[str, T] = {}

    def add(self, name: str, implementation: T) -> T:
        if name in self._loaded():
            raise InputError(f"there is already a {self.what} named {name!r}")
        self._by_name[name] = implementation
        return implementation

    def _loaded(self) -> dict[str, T]:
        if not self._is_loaded:
            self._is_loaded = True
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
        return self._by_name

    def __getitem__(self, name: str) -> T:
        return self._loaded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())
