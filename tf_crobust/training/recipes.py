"""Complete a run's config from the recipe that its defence has under that name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_crobust import defenses
from tf_crobust.config import TrainConfig
from tf_crobust.defenses.recipes import Recipe
from tf_crobust.errors import UserError
from tf_crobust.training.class_balance import BALANCED, UNWEIGHTED

_MAX_CLEAN_DROP = 0.05


def recipe_of(config: TrainConfig) -> Recipe:
    """The recipe that the config names. Refuses one that its defence lacks."""
    if recipe := defenses.named(config.defense).recipes.get(_name_of(config)):
        return recipe
    raise UserError(
        f"There is no recipe {config.recipe} for the {config.defense} defence: leave out --recipe."
    )


def fill_in(
    config: TrainConfig,
    image_shape: tuple[int, ...],
    train_size: int,
    earlier: Mapping[str, Any] | None = None,
) -> TrainConfig:
    """The config with the recipe's value in each field that was None.

    Args:
        earlier: the settings with which an earlier release began the job. They come first.
    """
    config = config.with_defense()
    recipe = recipe_of(config)
    values: dict[str, Any] = dict.fromkeys(("random_crop", "random_flip"), image_shape[2] > 1)
    values |= {"recipe": _name_of(config), "keep_frozen": False}
    values["class_weights"] = BALANCED if recipe.adapts else UNWEIGHTED
    values["max_clean_drop"] = _MAX_CLEAN_DROP if config.init_from else None
    values |= recipe.defaults(config, image_shape, train_size)
    values = {name: (earlier or {}).get(name, value) for name, value in values.items()}
    unset = {name: value for name, value in values.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **unset)


def _name_of(config: TrainConfig) -> str:
    fine_tunes = config.init_from and "fine_tuning" in defenses.named(config.defense).recipes
    return config.recipe or ("fine_tuning" if fine_tunes else "fast")


def dropout_rate(config: TrainConfig) -> float:
    """The dropout of `small_cnn`. An export needs it too, and must not import a run's defence."""
    return 0.5 if config.recipe == "paper" else 0.0
