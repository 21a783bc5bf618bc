"""A summary's numbers in plain words."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from nmca_lightning._notices import percentage
from nmca_lightning.evidence import LEVEL

# Beyond these a component shares a quarter of its variance with an EOG or ECG channel, or
# a fifth of it does not come back in a refit.
_FOLLOWS, _STABLE = 0.5, 0.9
# Blinks and heartbeats have more excess kurtosis than this, and the brain's rhythms less.
_BURSTS = 3
_LISTED, _LARGE_SHARE = 6, 0.25


def correlation_text(value: float | None) -> str:
    if value is None:
        return "not measured"
    # Rounding must not claim a perfect correlation.
    return f"{min(value, 0.9999):.4f}" if value >= 0.995 else f"{value:.2f}"


def p_text(value: float | None) -> str:
    return "not measured" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"


def _joined(items: Sequence[Any]) -> str:
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


def _named(places: Sequence[int], noun: str = "component") -> str:
    parts: list[Any] = []
    for _, members in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
        run = [place + 1 for _, place in members]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 3 else run
    return f"{noun}{'s' * (len(places) > 1)} {_joined(parts)}"


def _series(values: Sequence[float | None]) -> str:
    texts = [*map(correlation_text, values)]
    return ", ".join(texts if len(texts) <= _LISTED else [*texts[: _LISTED - 2], "...", texts[-1]])


def _headline(summary: dict[str, Any]) -> str:
    count, names = summary["n_components"], [*summary["views"]]
    # A name may be a whole list of columns, which would garble the sentence.
    readable = all(re.fullmatch(r"[\w.-]{1,20}", name) for name in names)
    views = _joined(names) if readable else f"the {len(names)} views"
    passed = sum(p is not None and p < LEVEL for p in summary["p_values"])
    if count and all(p is None for p in summary["p_values"]):
        return f"Could not test what {views} share, as no rows could be held out."
    if not passed and summary["evidence"]["verdict"] == "inconclusive":
        return f"Inconclusive: the data are too few or too short to show what {views} share."
    if not passed:
        return f"Found nothing that {views} share beyond chance."
    partly = any(0 < len(own) < len(names) for own in summary["shared_by"] or [])
    views = f"two or more of {views}" if partly else views
    found = f"Found {passed} component{'s' * (passed > 1)} that {views} share"
    return f"{found}." if passed == count else f"{found}, of the {count} that were fitted."


def _evidence(summary: dict[str, Any]) -> Iterator[str]:
    count, evidence = summary["n_components"], summary["evidence"]
    # ISA renumbers the components, and the evidence is for the directions that it mixes.
    noun = "direction" if summary["isa"] else "component"
    if not evidence["n_held_out"]:
        return
    if count:
        own, linear = _series(summary["correlations"]), _series(evidence["linear"][:count])
        yield f"On held-out rows the views correlate at {own} (linear CCA: {linear})."
    if failed := [k for k, p in enumerate(summary["p_values"]) if p is None or p >= LEVEL]:
        yield f"Chance could explain {_named(failed, noun)} (p is not below {LEVEL:g})."
    if len(evidence["correlations"]) > count:
        yield (
            f"The {'next' if count else 'best'} candidate reached "
            f"{correlation_text(evidence['correlations'][count])} on held-out rows "
            f"and was not kept (p: {p_text(evidence['p_values'][count])})."
        )
    marks = evidence["marks"][:count]
    for mark in filter(None, dict.fromkeys(marks)):
        places = [k for k, own in enumerate(marks) if own == mark]
        yield f"Caution for {_named(places, noun)}: {mark.replace('component', noun)}."
    stability = enumerate(evidence["stability"] or [])
    if shaky := [k for k, value in stability if value is not None and value < _STABLE]:
        yield f"A refit on other rows does not closely reproduce {_named(shaky, noun)}."
    if evidence["verdict"] != "found":
        yield evidence["scheme"]


def _outcome(summary: dict[str, Any]) -> Iterator[str]:
    if outcome := summary["outcome"]:
        score, chance = (correlation_text(outcome[name]) for name in ("score", "chance"))
        yield f"The outcome's held-out {outcome['measure']} is {score}, where chance is {chance}."


def _sharing(summary: dict[str, Any]) -> Iterator[str]:
    shared_by = [tuple(own) for own in summary["shared_by"] or []]
    if any(0 < len(own) < len(summary["views"]) for own in shared_by):
        for views in filter(None, dict.fromkeys(shared_by)):
            places = [k for k, own in enumerate(shared_by) if own == views]
            yield f"Shared by {_joined(views)}: {_named(places)}."
    if summary["n_components"] and (split := summary["variance_split"]):
        shared, private = (
            _joined([f"{percentage(own[part])} of {name}" for name, own in split.items()])
            for part in ("shared", "private")
        )
        yield f"On held-out rows, what is shared explains {shared}."
        if any(own["private"] for own in split.values()):
            yield f"Components that a view has alone explain {private}."


def _design(summary: dict[str, Any]) -> Iterator[str]:
    for name, lags in summary["lags"].items():
        yield f"{name} enters at {len(lags)} lags, from {lags[0]} to {lags[-1]} rows."
    if summary["depth"]:
        yield f"Depth of sequencing was removed from {_joined(summary['depth'])}."
    removed = [*summary["covariates"], *["each group's offset"] * summary["centres_groups"]]
    if removed:
        yield f"Removed from every view first: {_joined(removed)}."
    for name, shares in summary["explained_by"].items():
        if large := [k for k, share in enumerate(shares) if share and share >= _LARGE_SHARE]:
            low, high = (f"{pick(shares[k] for k in large):.0%}" for pick in (min, max))
            amount = low if low == high else f"{low} to {high}"
            subject = f"The {name} explain" if name in ("labels", "groups") else f"{name} explains"
            yield f"{subject} {amount} of {_named(large)}."


def _curves(summary: dict[str, Any]) -> Iterator[str]:
    curves = dict(zip(summary["views"], summary["curves"], strict=False))
    if not curves:
        return
    kinds = {
        own["kind"]: [n for n in curves if curves[n]["kind"] == own["kind"]]
        for own in curves.values()
    }
    each = (f"{kind} for {_joined(views)}" for kind, views in kinds.items())
    text = f"Curves chosen: {'; '.join(each)}."
    for kind, reason in dict.fromkeys(
        pair for own in curves.values() for pair in own["not_tried"].items()
    ):
        views = [name for name, own in curves.items() if own["not_tried"].get(kind) == reason]
        where = f" for {_joined(views)}" * (len(views) < len(curves))
        text += f" Not tried{where}: {kind}, as {reason}."
    yield text


def _kernel(summary: dict[str, Any]) -> Iterator[str]:
    if not (kernel := summary["kernel"]):
        return
    lows, own = [low for low, _ in kernel["intervals"]], summary["correlations"]
    if None not in lows + own and sum(lows) > sum(own):
        yield (
            f"A model that mixes channels does clearly better, at {_series(kernel['correlations'])}"
            '. Try the model "auto".'
        )


def _meaning(summary: dict[str, Any]) -> Iterator[str]:
    if isa := summary["isa"]:
        groups = [f"{{{', '.join(str(k + 1) for k in group)}}}" for group in isa["groups"]]
        yield (
            f"ISA unmixed them into {len(groups)} independent groups: {_joined(groups)}."
            if len(groups) > 1
            else "ISA found no separation: one group holds every component."
        )
        if len(groups) > 1 and (unsure := [k for k, flag in enumerate(isa["unsure"]) if flag]):
            reason = "Gaussian, or unstable between halves of the rows"
            yield f"Treat {_named(unsure, 'group')} as unsure: {reason}."
        if not isa["identifiable"]:
            gaussian = _named([k for k, flag in enumerate(isa["gaussian"]) if flag])
            yield f"{gaussian.capitalize()} look Gaussian, so ISA cannot separate them."
    for name, values in summary["eog_ecg"].items():
        if close := [k for k, value in enumerate(values) if abs(value) >= _FOLLOWS]:
            at = _series([values[k] for k in close])
            yield f"{name} correlates with {_named(close)} at {at}."
    follows = [
        [abs(value) >= _FOLLOWS for value in values] for values in summary["eog_ecg"].values()
    ]
    if bursts := [
        k
        for k, excess in enumerate(summary["kurtosis"])
        if excess and excess > _BURSTS and any(each[k] for each in follows)
    ]:
        yield (
            f"Bursts in {_named(bursts)} may be the eyes or the heart. In Python, data.with_views("
            f"fit.remove(data, {bursts}, above=3)) gives the recording without them."
        )


def verdict(summary: dict[str, Any]) -> list[str]:
    """The finding, then what supports it and what limits it, one point each."""
    return [
        _headline(summary),
        *summary["caveats"],
        *_outcome(summary),
        *_sharing(summary),
        *_evidence(summary),
        *_design(summary),
        *_curves(summary),
        *_kernel(summary),
        *_meaning(summary),
    ]
