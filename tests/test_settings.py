"""One declaration gives a setting its checks, its flag and its line in the reference."""

import dataclasses

import pytest
from absl import flags

import tf_crobust as cr
from pipelines import program, shared_flags
from tf_crobust.settings import REQUIRED, Settings, setting


@dataclasses.dataclass(frozen=True)
class Lens(Settings):
    """A lens."""

    zoom: float = setting(REQUIRED, "How far it zooms.", 0, 1)
    mount: str = setting("e", "Its mount.", choices=("e", "f"))
    blades: int | None = setting(None, "Of its aperture.", choices=(7, 9))
    stops: tuple[float, ...] = setting((2.0, 4.0), "Its f-numbers.", 1)
    filters: tuple[object, ...] = setting((), "Each as module:Class.")
    coated: bool = setting(True, "Whether it is coated.")


def given(*arguments):
    values = shared_flags.Flags()
    values.add(Lens)
    program.parse(values, arguments)
    return values.given_for(Lens)


def test_flags_are_parsed_by_the_fields_types():
    arguments = "--zoom=1/4 --mount=f --blades=9 --stops=3/2,8 --filters=a:B,c:D --nocoated"
    assert Lens(**given(*arguments.split())) == Lens(0.25, "f", 9, (1.5, 8), ["a:B", "c:D"], False)
    with pytest.raises(flags.Error, match=r"<e\|f>"):
        given("--mount=g")


def test_only_flags_that_were_typed_count_as_given():
    assert given() == {}
    assert given("--mount=e") == {"mount": "e"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"zoom": 2}, "zoom must be a number from 0 to 1; got 2"),
        ({"zoom": float("nan")}, "zoom must be"),
        ({"mount": None}, "mount must be one of e, f; got None"),
        ({"blades": 8}, "blades must be 7 or 9; got 8"),
        ({"stops": [2, 0.5]}, "stops must be a number of at least 1; got 0.5"),
    ],
)
def test_values_outside_the_declaration_are_refused(values, message):
    with pytest.raises(cr.UserError, match=message):
        Lens(**{"zoom": 0, **values})


def test_the_docstring_lists_the_settings():
    assert Lens.__doc__.startswith("A lens.\n\nArgs:\n    zoom: How far it zooms.\n    mount: ")
