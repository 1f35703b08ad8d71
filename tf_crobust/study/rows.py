"""The rows of a study, and what each still lacks in its folder."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crobust import report, results
from tf_crobust.config import GRID_SETTINGS, ROW_SETTINGS, WITHOUT_BETA, StudyConfig, TrainConfig
from tf_crobust.errors import UserError
from tf_crobust.results import stability
from tf_crobust.store import files, legacy, records, saving
from tf_crobust.store.jobs import JobFolder, JobKind
from tf_crobust.training import recipes
from tf_crobust.training.plan import Plan, make_plan, refuse_unused_settings
from tf_crobust.training.run import RUN

STUDY = JobKind(
    "study.json",
    compared=("settings", "data", "attacks", "starting_weights"),
    products=(*RUN.products, *report.PRODUCTS),
    ignored=RUN.ignored,
    shared=True,
)
_OF_EACH_DEFENSE = ("pgd_steps", "pgd_step_size", "rt_draws", "random_crop")


class Row(NamedTuple):
    """One defence, β and seed. `plotted` marks the one row of each defence in the figures."""

    name: str
    folder: str
    plan: Plan
    plotted: bool

    @property
    def needs_training(self) -> bool:
        """Whether it has yet to be trained to the end."""
        return not (self.is_done or files.exists(self.folder, saving.KERAS_FILE))

    @property
    def needs_results(self) -> bool:
        """Whether it has yet to be attacked."""
        return not files.exists(self.folder, results.RECORD)

    @property
    def needs_stability(self) -> bool:
        """Whether it has yet to be measured for the figures."""
        return self.plotted and not files.exists(self.folder, stability.FILE)

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to do for it."""
        return not (self.needs_results or self.needs_stability)


class Study:
    """The rows of this shard. A folder may gain rows, but one of other settings is refused."""

    def __init__(
        self,
        config: TrainConfig,
        grid: StudyConfig,
        folder: files.PathLike,
        strategy: tf.distribute.Strategy | None,
    ) -> None:
        self.grid, self.folder = grid, folder
        self._given = config = config.with_defense("all")
        self.plan = make_plan(config, strategy, legacy.earlier_settings(folder))
        if self.plan.is_pytorch:
            raise UserError("A study compares SavedModels, so --init_from must be a Keras model.")
        # Test images that are missing should be refused before any training.
        self.test_size = len(self.plan.select("test", grid.num_examples).places)
        trained = self.plan.record()
        self.record = {
            "settings": _without(trained["settings"], ROW_SETTINGS),
            "data": trained["data"],
            "starting_weights": trained["starting_weights"],
            "attacks": _without(records.plain(grid), GRID_SETTINGS),
        }
        if JobFolder(STUDY, folder, self.record).stored is None:
            refuse_unused_settings(config, [*dict.fromkeys(point[0] for point in grid.points())])
            self.plan.refuse_unfit()
        self.rows = [self._row(*point) for point in grid.points_of_shard()]

    def _row(self, defense: str, beta: float, seed: int) -> Row:
        weight = "" if defense in WITHOUT_BETA else f"-beta{beta:.12g}"
        name = f"{defense.replace(':', '.')}{weight}-seed{seed}"
        highest = max(point[1] for point in self.grid.points() if point[0] == defense)
        plotted = (beta, seed) == (highest, self.grid.seeds[0]) and self.grid.stability_examples > 0
        # The rows share their epochs, but each defence has its own search.
        own = {setting: getattr(self._given, setting) for setting in _OF_EACH_DEFENSE}
        plan = self.plan.with_settings(defense=defense, beta=beta, seed=seed, **own)
        folder = files.join(self.folder, name)
        earlier = legacy.earlier_settings(folder)
        filled = recipes.fill_in(plan.config, plan.source.image_shape, plan.examples.size, earlier)
        plan = dataclasses.replace(plan, config=filled)
        JobFolder(RUN, folder, plan.record())  # Refuses a copied-in row of other settings.
        return Row(name, folder, plan, plotted)


def _without(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
