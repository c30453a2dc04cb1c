"""A --classes file: each class's folders, and its description for the VLM."""

import re
import tomllib
from pathlib import Path
from typing import Any

from ..config import Refusal
from .storage import read_text

UCF_CRIME = Path(__file__).parent.with_name("ucf-crime.toml")
MAX_CLASSES = 20  # VLM servers return the probabilities of at most 20 candidate tokens


def read_classes(path: Path, order: list[str] | None = None) -> dict[str, dict]:
    """Return the settings `folders` and `descriptions`, with the normal class last.

    `order` lists the classes of a stored model. If the file has the same ones, they get that order.
    """
    try:
        classes = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path}: {error}; see {UCF_CRIME} for an example") from None
    for name, entry in classes.items():
        if not re.fullmatch(r"\w[\w -]*", name):
            raise Refusal(
                f"{path}: rename the class {name!r} with letters, digits, spaces, _ and - only"
            )
        if not is_class_entry(entry):
            form = 'folders = ["..."], description = "..." and normal = true'
            raise Refusal(f"{path}: [{name}] takes only {form}")
    normal = [name for name in classes if classes[name].get("normal")]
    if len(normal) != 1 or not 2 <= len(classes) <= MAX_CLASSES:
        raise Refusal(
            f"{path}: name 2 to {MAX_CLASSES} classes, exactly one of them with normal = true"
        )
    names = [name for name in classes if name not in normal] + normal
    if order and set(order) == set(names) and order[-1] == names[-1]:
        names = order
    return {
        "folders": {
            name: [folder.strip() for folder in classes[name].get("folders", [])] for name in names
        },
        "descriptions": {name: classes[name].get("description", name).strip() for name in names},
    }


def is_class_entry(entry: Any) -> bool:
    types = {"folders": list, "description": str, "normal": bool}
    if not isinstance(entry, dict) or any(type(entry[key]) is not types.get(key) for key in entry):
        return False
    return all(isinstance(folder, str) for folder in entry.get("folders", []))
