"""Turn the text of a setting into a value of its type."""

from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null", "None")
_LARGEST_NUMBER = 1e300
_DESCRIPTIONS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a section",
}


def convert(key: str, given: object, annotation: Any) -> Any:
    """Convert what the user has given for `key` to the type of that field of `Settings`.

    Args:
        key: The setting's name, for errors.
        given: A string, or a list or dict from `config_file.parse`.
        annotation: The field's type, such as `int`, `list[str] | None` or a `Literal`.
    """
    if isinstance(annotation, UnionType):  # always some type or None
        if given in _NOTHING:
            return None
        (annotation,) = set(get_args(annotation)) - {NoneType}

    if annotation == list[str]:
        # An empty list is taken for one item, and so is refused as no text.
        items = given if isinstance(given, list) and given else [given]
        return [convert(key, item, str) for item in items]
    if annotation is dict and isinstance(given, dict):
        return _guess(given)
    if isinstance(given, str) and given:
        value = _convert_text(given, annotation)
        if value is not None:
            return value
    expected = _DESCRIPTIONS.get(annotation) or "one of " + ", ".join(get_args(annotation))
    raise ValueError(f"{key} must be {expected}, got {given!r}")


def _convert_text(text: str, annotation: Any) -> object:
    """Return None if `text` is no value of that type."""
    if annotation is str:
        return text
    if get_origin(annotation) is Literal and text in get_args(annotation):
        return text
    if annotation is bool:
        return _BOOLEANS.get(text.lower())
    if annotation in (int, float):
        number = _number(text)
        is_in_range = number is not None and abs(number) < _LARGEST_NUMBER
        if is_in_range and annotation(number) == number:  # 1e3 is a whole number, and 1.5 is not
            return annotation(number)
    return None


def _number(text: str) -> int | float | None:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    return None


def _guess(given: Any) -> Any:
    """Guess the types within a section, where only transformers or PEFT knows them."""
    if isinstance(given, dict):
        return {key: _guess(item) for key, item in given.items()}
    if isinstance(given, list):
        return [_guess_item(item) for item in given]
    number = _number(given)
    if number is not None:
        return number
    if given in _NOTHING or given.lower() == "null":
        return None
    return _BOOLEANS.get(given.lower(), given)


def _guess_item(item: object) -> object:
    """A word in a list is a name, such as a module's, even if it is `on` or `no`."""
    if isinstance(item, str) and item.isalpha():
        return item
    return _guess(item)
