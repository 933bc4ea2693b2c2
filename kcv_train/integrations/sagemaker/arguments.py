"""Turns hyperparameters, as either SDK spells them, into an ordinary command line."""

import ast
import json
import os
from collections.abc import Sequence
from typing import Any

_UNSET = ("", "null", "None")
#: What a tuning job adds for SageMaker's own use. The v3 driver passes it on.
_INTERNAL = ("--_tuning_objective_metric", "--sagemaker_")


def literal(text: str) -> Any:
    """Returns the value that JSON or a Python literal spells, or else the text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _plain(text: str) -> str:
    value = literal(text) if text.startswith(('"', "[")) else text
    if isinstance(value, list):
        return ",".join(map(str, value))
    return _plain(value) if isinstance(value, str) and value != text else text


def respelled(arguments: Sequence[str]) -> list[str]:
    """Drops flags that are None, unquotes JSON strings and writes lists with commas.

    With no arguments it takes them from SM_HPS, which is all that a v3 `command` is given.
    """
    typed = literal(os.environ.get("SM_HPS", "{}"))
    typed = typed if isinstance(typed, dict) else {}
    waiting = list(arguments) or [f"--{name}={json.dumps(typed[name])}" for name in typed]
    result = []
    while waiting:
        argument = waiting.pop(0)
        flag, equals, text = argument.partition("=")
        if not flag.startswith("--") or not (equals or (waiting and waiting[0][:2] != "--")):
            result.append(argument)
            continue
        text = _plain(text if equals else waiting.pop(0))
        if isinstance(value := typed.get(flag[2:]), dict) and not text.startswith("{"):
            text = json.dumps(value)  # v2 writes a dictionary as a=1,b=2, which loses the types.
        if text not in _UNSET and not flag.startswith(_INTERNAL):
            result.append(f"{flag}={text}")
    return result
