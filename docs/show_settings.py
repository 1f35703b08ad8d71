"""A griffe extension, with which the Python reference shows what `setting(...)` declares."""

import dataclasses
import importlib
from typing import Any

import griffe


class ShowSettings(griffe.Extension):
    """griffe only reads the source, so this takes the defaults and the help from the class."""

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        if "Settings" not in map(str, cls.bases):
            return
        config = getattr(importlib.import_module(cls.module.path), cls.name)
        cls.docstring.value = config.__doc__
        for field in dataclasses.fields(config):
            is_required = field.default is dataclasses.MISSING
            cls.members[field.name].value = None if is_required else repr(field.default)
