"""Which chat template a model speaks with: its own, or the one that `model.chat_template` names."""

import inspect
import re
from datetime import date
from pathlib import Path

from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.files import read_text
from nemo_rlhf.data.settings import ModelSettings
from nemo_rlhf.data.templates import built_in_source
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.template_defaults import remove_template_defaults

BUILT_IN = ("plain", "chatml")


def chat_of(files: ModelFiles, settings: ModelSettings, today: date, is_main_model: bool) -> Chat:
    """A command's other models, such as a judge, get the same arguments, and the same template if they have none.

    A named template becomes the tokenizer's own, so that every export carries it.
    """
    tokenizer, arguments = files.tokenizer, settings.chat_template_kwargs or {}
    named = settings.chat_template if is_main_model or not tokenizer.chat_template else None
    if named:
        tokenizer.chat_template = _source(named)
    elif not tokenizer.chat_template:
        raise UserError(
            f"{files.name} has no chat template. Name one as model.chat_template: {', '.join(BUILT_IN)}, a Jinja file, "
            "or another model."
        )
    # An export's defaults are redundant where the arguments are given, and a branch compares the template's text.
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: remove_template_defaults(text, arguments) for name, text in templates.items()}
    else:
        tokenizer.chat_template = remove_template_defaults(templates, arguments)
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name in arguments:
        if name in reserved or (is_main_model and name not in re.findall(r"\w+", tokenizer.get_chat_template())):
            raise UserError(
                f"model.chat_template_kwargs.{name} is not an argument of the chat template of {files.name}."
            )
    chat = Chat(tokenizer, files.eos_token_ids, today, arguments)
    if named and chat.text_after_reply:
        raise UserError(
            f"model.chat_template={named} ends a reply with {chat.text_after_reply!r}, which is not a token of "
            f"{files.name}, so sampling would not stop there. `plain` suits every vocabulary."
        )
    return chat


def _source(name: str) -> str:
    if name in BUILT_IN:
        return built_in_source(f"chat_{name}.jinja")
    if not Path(name).expanduser().is_file() and not name.endswith((".jinja", ".j2")):
        lender = ModelFiles(name, "model.chat_template")
        if not lender.tokenizer.chat_template:
            raise UserError(f"{lender.name} has no chat template either.")
        return lender.tokenizer.get_chat_template()
    return read_text(name)
