"""The three sentences that open a report: how often by chance, how often at worst, from what."""

from tf_crobust.report import words
from tf_crobust.results import Results
from tf_crobust.threat import Threat

_WITHIN = {
    Threat.NOISE: "noise alone is",
    Threat.RT: "changes without noise are",
    Threat.UNION: "noise or else the other changes are",
    Threat.COMPOSITION: "the changes are",
}


def sentences(found: Results) -> list[str]:
    """Results without random draws have nothing to say of the cause."""
    return [*filter(None, (_by_chance(found), _at_worst(found), _from_what(found)))]


def curves_to_try(found: Results) -> str:
    """What `--curves` would show, if a threat has left no image standing."""
    threat, zeros = found.threat, [Threat.named(t) for t, v in found.searched.items() if not v]
    ranked = found.random["breaks_that_need"] if found.random else threat.budget_names
    moves = [name for name in ranked if name != "epsilon" and threat.budget(name)]
    names = ["epsilon"] * bool(threat.epsilon and set(zeros) - {Threat.RT})
    names += moves[:1] * bool(Threat.RT in zeros or (zeros and not threat.epsilon))
    names = [name for name in names if name not in found.curves]
    if not (names and found.accuracy["clean"]):
        return ""
    nouns = " or ".join(words.noun(name, threat) for name in names)
    return (
        "A worst case of 0% cannot tell this model from a weaker one. Measured again with "
        f"--curves={','.join(names)}, it would show how much {nouns} it takes to break each image, "
        "and how many withstand each smaller limit."
    )


def _by_chance(found: Results) -> str:
    unchanged = words.share(1 - found.accuracy["clean"])
    if found.random is None or found.random_accuracy is None:
        opening = f"With no change, the model {_fails(found, unchanged)}."
        return opening if found.measure == "accuracy" else ""
    low, high = (words.share(1 - end) for end in reversed(found.random["interval"]))
    fails = _fails(found, words.share(1 - found.random_accuracy))
    against = f", against {unchanged} with no change" * (found.measure == "accuracy")
    return (
        f"Under changes that happen at random within the limits, the model {fails} (95% interval: "
        f"{low} to {high}){against}."
    )


def _at_worst(found: Results) -> str:
    widest = next(reversed(found.searched or found.certified), None)
    if widest is None:
        why = "the attacks could not search this model" if found.withheld else "no attack was run"
        return f"Its worst case is not known, as {why}."
    bounds, when = [], f"At worst, when {_WITHIN[Threat.named(widest)]} chosen against it"
    if found.searched.get(widest) == 1:
        if found.certified.get(widest) == 1:
            return f"{when}, the model provably {_fails(found, 'none')}."
        return f"{when}, the model {_fails(found, 'none')}, as far as the attacks could find."
    if widest in found.searched:
        broken = 1 - found.searched[widest]
        bounds.append(f"{'at least ' if broken < 1 else ''}{words.share(broken)}")
    if found.certified.get(widest):
        bounds.append(f"provably at most {words.share(1 - found.certified[widest])}")
    if not bounds:
        return "Its worst case is not known, as no attack gave a figure and nothing was proved."
    return f"{when}, the model {_fails(found, ' and '.join(bounds))}."


def _fails(found: Results, share: str) -> str:
    """What the model does to that share of the images."""
    mistakes = found.criterion.mistakes
    if found.measure == "stability" and not mistakes:
        return f"changes its answer on {share} of the images"
    if len(mistakes) > 1 or found.measure == "stability":
        return f"makes a mistake that counts on {share} of the images"
    true, answer = mistakes[0] if mistakes else (None, None)
    whose = f"{words.quoted(found, true)} " if true is not None else "other " * bool(mistakes)
    if answer is None:
        return f"is wrong on {share} of the {whose}images"
    return f"takes {share} of the {whose}images for {words.quoted(found, answer)}"


def _from_what(found: Results) -> str:
    record, threat, clauses = found.random, found.threat, []
    if not (record and record["wrong_alone"]):
        return ""
    name, wrong = next(iter(record["wrong_alone"].items()))
    if wrong and list(record["wrong_alone"].values()).count(wrong) > 1:
        clauses.append(
            f"no one change stands out by itself, and none was wrong in more than {wrong} of "
            f"{record['tries_alone']} tries"
        )
    elif wrong:
        clauses.append(
            f"by itself, {words.limit(name, threat)} does most harm, with {wrong} of "
            f"{record['tries_alone']} tries wrong at that limit"
        )
    elif record["tries_alone"]:
        clauses.append(
            f"no one change caused a mistake by itself, in {record['tries_alone']} tries each"
        )
    name, needed = next(iter(record["breaks_that_need"].items()))
    noise, moves = (found.searched.get(key) for key in (threat.norm, "rt"))
    # The attacks try transforms first, so the breaks alone would make too little of the noise.
    if noise is not None and moves is not None and noise < moves and threat.space.moves:
        clauses.append(
            f"at worst, chosen noise ({words.share(1 - noise)} failing) does more than all the "
            f"other changes together ({words.share(1 - moves)})"
        )
    elif needed:
        clauses.append(
            f"the worst cases most often need {words.noun(name, threat)} ({needed} of the "
            f"{record['breaks_examined']} that were examined)"
        )
    text = "; ".join(clauses)
    return text and f"{text[0].upper()}{text[1:]}."
