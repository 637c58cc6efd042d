"""Default values for a chat template's arguments, stored as leading lines of the template itself."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

_DEFAULT_LINE = re.compile(r"\{% if (\w+) is not defined %\}\{% set \1 = .* %\}\{% endif %\}\{# training default #\}")


def add_template_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """Return a template that renders as `template` does with `arguments`, unless its caller overrides them."""
    # Chat templates are rendered with trim_blocks, which removes the newline after each line.
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}{{% endif %}}"
        "{# training default #}\n"
        for name, value in arguments.items()
    ]
    return "".join(lines) + remove_template_defaults(template, arguments)


def remove_template_defaults(template: str, names: Collection[str]) -> str:
    """Undo `add_template_defaults` for the arguments in `names`."""
    lines = template.split("\n")
    return "\n".join(line for line in lines if not ((match := _DEFAULT_LINE.fullmatch(line)) and match[1] in names))
