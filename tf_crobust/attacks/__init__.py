"""The attacks. Each is a small object that holds its settings.

cr.evaluate(model, images, labels, threat, attacks=["standard", cr.attacks.APGD(steps=50)])
"""

from tf_crobust.attacks.aaa import AAA
from tf_crobust.attacks.apgd import APGD
from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.composite import AroundWorstWarp, Union
from tf_crobust.attacks.given import Given
from tf_crobust.attacks.grid import Grid
from tf_crobust.attacks.pgd import PGD
from tf_crobust.attacks.restarts import JointRestarts, Restarts
from tf_crobust.attacks.rt_refined import RefinedRT
from tf_crobust.attacks.square import Square
from tf_crobust.attacks.standard import STANDARD, Joint

__all__ = [
    "AAA",
    "APGD",
    "PGD",
    "STANDARD",
    "AroundWorstWarp",
    "Attack",
    "Given",
    "Grid",
    "Joint",
    "JointRestarts",
    "RefinedRT",
    "Restarts",
    "Square",
    "Union",
]
