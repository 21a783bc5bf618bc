"""What a column's name says about its contents."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal[
    "row number", "feature", "id", "time", "label", "subject", "occasion", "value", "rank"
]

_SUFFIX = r" ?(ids?|no|nr|num|number|names?|code)"
_PEOPLE = "subject|participant|patient"
_SAMPLES = f"sample|{_PEOPLE}|trial|epoch|cell"
# These name a subject only if two tables agree on the column: 'mouse' may also be a count.
_SUBJECTS = f"{_PEOPLE}|subj|sub|person|individual|user|donor|animal|mouse|rat"
_OCCASIONS = "visit|session|ses|time ?point|wave|day|week|month|year|run|block|rep|replicate"
_FEATURES = (
    "feature|variable|var|gene|gene symbol|symbol|ensembl|probe|probe ?set|id ref|transcript|"
    "protein|peptide|mi ?rna|metabolite|lipid|compound|analyte|(bio)?marker|taxon|taxa|genus|otu|"
    "asv|channel|sensor|electrode|roi|measure|metric|parameter"
)
# The first that matches is the name's role.
_ROLES: dict[Role, str] = {
    "row number": r"|unnamed \d+|level 0|index|idx|row ?(no|num|number|names?)?|no|nr",
    "feature": f"({_FEATURES})(s|{_SUFFIX})?",
    "id": f"(.* )?(ids?|identifier|uuid|barcode)|id .*|name|key|({_SAMPLES})(s|{_SUFFIX})?",
    "time": r"date|datetime|date time|timestamp|times?( (s|ms|sec|seconds|utc))?",
    "label": r"labels?|class",
    "subject": f"({_SUBJECTS})({_SUFFIX})?",
    "occasion": f"({_OCCASIONS})({_SUFFIX})?",
    "value": r"val|(value|count|measurement|reading)s?|expression|abundance|intensity|conc\w*",
    "rank": r"(.* )?(rank|ranking|place|position|percentile|score)s? ?\d*( .*)?",
}


@lru_cache(maxsize=2**16)
def words(name: str) -> str:
    """A name in lower-case words, so that ``SampleID`` and ``sample_id`` compare equal."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()


_ANY_ROLE = re.compile("|".join(f"(?P<r{n}>{text})" for n, text in enumerate(_ROLES.values())))


@lru_cache(maxsize=2**16)
def role_of(name: str) -> Role | None:
    """What a column of this name holds; None for an ordinary measurement."""
    match = _ANY_ROLE.fullmatch(words(name))
    return list(_ROLES)[int(str(match.lastgroup)[1:])] if match else None


def names_subjects(name: str) -> bool:
    """Whether the column tells people or animals apart, each of whom may have many rows."""
    return bool(re.fullmatch(f"({_SUBJECTS})(s|{_SUFFIX})?", words(name)))


def names_samples(name: str) -> bool:
    """Whether the name, such as ``sample_id``, leaves no doubt that the column holds ids."""
    return bool(re.fullmatch(f"({_SAMPLES}|{_SUBJECTS}){_SUFFIX}", words(name)))


def could_be_count(name: str) -> bool:
    """Whether an id's name is a plural, such as ``cells`` or the gene ``IDS``."""
    return bool(re.fullmatch(f"(id|{_SAMPLES})s", words(name)))


def identifies(name: str) -> bool:
    """Whether a column of this name may say which sample a row is."""
    return role_of(name) in ("id", "time", "subject", "occasion")
