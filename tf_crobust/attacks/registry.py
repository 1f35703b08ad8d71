"""Find attacks by name, a user's own among them."""

import re
from typing import Any

from tf_crobust import user_code
from tf_crobust.attacks.aaa import AAA
from tf_crobust.attacks.apgd import APGD
from tf_crobust.attacks.base import Attack
from tf_crobust.attacks.composite import AroundWorstWarp, Union
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.given import UserAttackAdapter
from tf_crobust.attacks.grid import Grid
from tf_crobust.attacks.pgd import PGD
from tf_crobust.attacks.rt_refined import RefinedRT
from tf_crobust.attacks.square import Square
from tf_crobust.attacks.standard import Joint
from tf_crobust.config import THREAT_KEYS, AttackConfig
from tf_crobust.errors import UserError, check_choice
from tf_crobust.store import files

_RESERVED = re.compile(
    r"clean|label|none|paper|at_random|(standard|robust_|certified_|smallest_|drawn_).*"
)


def built_in(config: AttackConfig) -> dict[str, PooledAttack]:
    """Every attack that has a name of its own, with the settings that flags give it."""
    attacks: list[PooledAttack] = [APGD(), Square(), Grid(), RefinedRT(), Joint()]
    for noise in (PGD(config.pgd_steps, config.pgd_step_size), AAA(config.aaa_schedule)):
        attacks += [noise, Union(noise), AroundWorstWarp(noise), AroundWorstWarp(noise, by_kl=True)]
    return {attack.name: attack for attack in attacks}


def resolve(config: AttackConfig) -> tuple[dict[str, PooledAttack], dict[str, Any]]:
    """The attacks that a config names besides `standard`, and a record of those that are not ours.

    A union brings its two parts, which it has to run anyway.
    """
    ours = built_in(config)
    attacks = {
        item: ours[item] for item in config.attacks if isinstance(item, str) and item in ours
    }
    for union in [attack for attack in attacks.values() if isinstance(attack, Union)]:
        attacks |= {union.noise.name: union.noise, "rt": ours["rt"]}
    own: dict[str, dict[str, Any]] = {}
    for item in config.attacks:
        if isinstance(item, str) and not user_code.NAME.fullmatch(item):
            continue
        attack = _checked(user_code.imported(item, "attacks") if isinstance(item, str) else item)
        name, number = attack.name, 1
        while name in attacks:
            name = f"{attack.name}_{(number := number + 1)}"
        is_ours = type(attack).run is PooledAttack.run
        attacks[name] = attack if is_ours else UserAttackAdapter(attack, name)
        own[name] = {"threat": attack.threat}
        own[name] |= user_code.described(attack, type(attack).run, files.fingerprint)
        if is_ours:  # The attack version stands for our code.
            del own[name]["code"]
    return attacks, own


def _checked(attack: Any) -> Any:
    attack = attack() if isinstance(attack, type) and issubclass(attack, Attack) else attack
    if not isinstance(attack, Attack) or type(attack).run is Attack.run:
        raise UserError(f"{attack!r} must be a cr.Attack that has a run method.")
    if not re.fullmatch(r"[a-z][a-z\d_]{0,59}", str(attack.name)) or _RESERVED.fullmatch(
        attack.name
    ):
        raise UserError(
            f"An attack cannot be named {attack.name!r}: give it a `name` of its own, in small "
            "letters, digits and underscores."
        )
    check_choice(f"The threat of {attack.name}", attack.threat, THREAT_KEYS)
    return attack
