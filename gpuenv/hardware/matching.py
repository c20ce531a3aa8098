"""Which known cards a name can mean.

A name is a model (`3090`, `a100`, `titan`) and words around it. Some words must hold for the card (`ada`,
`pro`, the `s` of `l40s`), some only choose among the cards that are left (`quadro`, `ti`), and some say
nothing about the chip (`80gb`, `pcie`, `asus`). Any other word may name a product that we have never heard
of, so the name then matches nothing.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from gpuenv.data.cards import Card, cards

MAX_NAME_LENGTH = 200

# The patterns are left uncompiled, as in `names`: a plain `detect` imports both and uses neither.
_CHOOSING = frozenset({"quadro", "rtx", "gtx", "gt", "ti", "super", "laptop", "jetson"})
_SERIES = frozenset({"quadro", "rtx", "gtx", "gt", "jetson"})
_SILENT = (
    r"nvidia|nv|geforce|tesla|grid|corporation|gpus?|graphics|cards?|generation|gen|with|design|edition"
    r"|tensor|core|mobile|notebook|desktop|workstation|server|maxq|founders|fe|oc|lhr|oem|gaming|turbo"
    r"|blower|passive|active|shared|mega|mig|me|vgpu|vws|dgx|hgx|nvlink|pcie?|sxm\d?|nvl\d*|hbm\d?e?|gddr\dx?"
    r"|asus|rog|strix|tuf|dual|msi|ventus|suprim|trio|gigabyte|aorus|evga|zotac|pny|palit|gainward|inno3d"
    r"|dell|hpe?|lenovo|\d+(?:gi?b?|mi?b)"
)
_AFTER_MODEL = r"(?:4|6|8|11|12|16|20|24|32|40|48|64|80|94|96|141)|\d\d?[qcab]"
_RUN_TOGETHER = (
    r"(nvidia|geforce|tesla|quadro|titan|jetson|rtx|gtx|super|blackwell|laptop|pcie|sxm\d?|nvl(?!ink)\d*"
    r"|(?<=\d)(?:ti|ada)|pro(?=\d)|\bgt(?=\d))"
)
_MODEL = r"([a-z]{0,2}\d+)([a-z]*)"
_NAMED_MODELS = frozenset({"titan", "orin", "xavier", "thor", "spark"})


class _Words(NamedTuple):
    model: str
    suffix: str
    others: frozenset[str]


def _words(name: str) -> _Words:
    text = re.sub(r"max[\W_]?q|pci[\W_]e(?:xpress)?\b|\((?:r|tm)\)|[®™]", " ", name.lower())
    text = re.sub(_RUN_TOGETHER, r" \1 ", re.sub(r"[\W_]+", " ", text))
    text = re.sub(r"(?<=\d) (?=[gm]i?b\b)", "", text)
    text = re.sub(r"\b(mx|[abhklmpt]|(?<!titan )v) +(?=\d+[a-z]?\b(?<!\dg))", r"\1", " ".join(text.split()))
    text = re.sub(r"(?<=\d{4}) d\b", "d", text)
    text = re.sub(r"\b([ahpv][18]00)(?:dx?|xm?|l)(?= \d+[qcab]\b)", r"\1", text)  # a virtual GPU's profile
    model, suffix, others = "", "", set()
    for word in text.split():
        if re.fullmatch(_SILENT, word) or (model and re.fullmatch(_AFTER_MODEL, word)):
            continue
        if not model and (match := re.fullmatch(_MODEL, word)):
            model, suffix = match.groups()
        else:
            others.add(word)
    return _Words(model, suffix, frozenset(others))


def _spaced(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.lower()).lstrip().removeprefix("nvidia ")


def squashed(name: str) -> str:
    """A name without case, punctuation or the brands that people leave out."""
    return re.sub(r"[\W_]+|nvidia|geforce|tesla", "", name.lower())


@cache
def _by_squashed_name() -> dict[str, list[Card]]:
    table: dict[str, list[Card]] = {}
    for card in cards():
        table.setdefault(squashed(card.name), []).append(card)
    return table


@cache
def _card_words(card: Card) -> _Words:
    return _words(card.name)


def _by_words(name: str) -> list[Card]:
    query = _words(name)
    needed = query.others - _CHOOSING
    if not (query.model or needed):
        return []
    if query.model:
        alike = [c for c in cards() if query.model in c.name.lower() and _card_words(c).model == query.model]
        # `k40` is any of K40c, K40m and K40s, but `m2000` is not the M2000M.
        same_suffix = [card for card in alike if _card_words(card).suffix == query.suffix]
        found = same_suffix if same_suffix or query.suffix else alike
    elif needed & _NAMED_MODELS or "jetson" in query.others:
        found = list(cards())
    else:  # only an architecture's name is left to go by
        return [c for c in cards() if needed == {c.architecture.lower()} and c.host != "jetson"]
    found = [card for card in found if needed <= _card_words(card).others | {card.architecture.lower()}]
    for word in sorted(query.others & _CHOOSING):
        found = [card for card in found if word in _card_words(card).others] or found
    # The `A` of `RTX 3050 A` is another chip, which nobody means without writing it.
    return [card for card in found if "a" not in _card_words(card).others - query.others] or found


def _by_start(start: str) -> list[Card]:
    spaced = _spaced(start)
    found = [card for card in cards() if f"{_spaced(card.name)} ".startswith(spaced)]
    key = squashed(start)
    return found or [card for card in cards() if squashed(card.name).startswith(key)]


def is_cut_off(name: str) -> bool:
    return name.endswith(("..", "…"))


def matching_cards(name: str) -> list[Card]:
    """The cards that `name` can mean. A name that ends in `...` stands for all that start like it."""
    if len(name) > MAX_NAME_LENGTH:
        return []
    if is_cut_off(name):
        return _by_start(name.rstrip(".…"))
    return _by_squashed_name().get(squashed(name)) or _by_words(name)


def proper_name(name: str, found: Iterable[Card]) -> str:
    """`GeForce RTX 3090` for `3090`; `name` itself where the cards' names all say more than it does."""
    exact = _by_squashed_name().get(squashed(name))
    if exact:
        return exact[0].name
    query = _words(name)
    said = query.others - _SERIES
    plain = {
        card.name
        for card in found
        if _card_words(card)[:2] == query[:2] and _card_words(card).others - _SERIES == said
        if not re.search(r"Max-Q|OEM|\dGB|SXM|PCI|NVL|HBM", card.name)
    }
    return plain.pop() if len(plain) == 1 else name


def similar_cards(name: str) -> list[str]:
    """Names that `name` may be a typo of, nearest first."""
    import difflib

    names: dict[str, str] = {}
    for card in sorted(cards(), key=lambda card: len(card.name)):
        words = _card_words(card)
        model = words.model + words.suffix
        whole = re.sub(r"\W", "", card.name.lower())
        for key in (whole, squashed(card.name), model, *(s + model for s in sorted(words.others & _SERIES))):
            names.setdefault(key, card.name)
    close = difflib.get_close_matches(squashed(name[:MAX_NAME_LENGTH]), names, n=8, cutoff=0.7)
    wanted = sorted(squashed(name))
    swapped = [key for key in close if sorted(key) == wanted]  # the likeliest slip
    return list(dict.fromkeys(names[key] for key in swapped or close))[:3]
