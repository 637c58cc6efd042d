"""`nemo-rlhf data`: rows as they are understood."""

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.printing import print_lines
from nemo_rlhf.cli.tool_schemas import ShowDataConfig
from nemo_rlhf.data.files import json_line
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.data.trl_format import convert_to_trl
from nemo_rlhf.errors import UserError


def show_data(source: str, overrides: list[str]) -> None:
    if others := [one for one in overrides if "=" not in one]:
        raise UserError(f"data takes one source, and was also given {others[0]}. Put a glob or a list in quotes.")
    config = load_config(ShowDataConfig, overrides)
    rows = read_rows(source, config.data)
    converted = convert_to_trl(rows) if config.format == "trl" else (row.as_dict() for row in rows)
    print_lines(map(json_line, converted))
