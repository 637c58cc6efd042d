from dataclasses import dataclass

from pydantic import PositiveInt

Source = str | list[str]
"""A file, a folder, a glob or a Hub data set, or a list of them with optional weights."""

TOKEN_BUDGET = {"cpu": 1024, "cuda": 8192}  # in one pass, by default; more would only take memory


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    path: str
    """A Hub id or a directory, of a model or a PEFT LoRA adapter, or a `.nemo` archive."""
    revision: str | None = None
    """The branch, tag or commit of a Hub model. Default: the commit that the run recorded, or else `main`."""
    max_seq_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. Default: the model's context."""
    chat_template: str | None = None
    """`plain`, `chatml`, a Jinja file, or another model whose template to take. Default: the model's own."""
    chat_template_kwargs: dict[str, bool | int | float | str] | None = None
    """Arguments of the chat template, as in `model.chat_template_kwargs.enable_thinking=false`."""


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    columns: dict[str, str] | None = None
    """Which of the file's columns to read under which name, as in `data.columns.prompt=query`."""
    system: str | None = None
    """A system message for the rows that have none."""
    max_bad_rows: PositiveInt | None = None
    """Skip up to so many rows of a file that fit no shape. Default: one stops the command."""
