"""Writes an actor's weights as a model's folder."""

from pathlib import Path

from nemo_rlhf.cli.session import Session
from nemo_rlhf.protocols import Actor, Weights
from nemo_rlhf.records import Message
from nemo_rlhf.training import atomic
from nemo_rlhf.training.user_files import copy_user_files


def publish_model(session: Session, actor: Actor, card: str, path: Path) -> None:
    adapter = actor.adapter()

    def write(weights: Weights) -> None:
        draft = atomic.draft_folder(path)
        ending = session.chat.dialogue_tokens([Message(role="user", content="?")], "!")[-1]
        session.source.export(weights, session.chat.stop_ids, draft, ending, session.template_arguments)
        if adapter:
            session.source.export_adapter(adapter, draft / "adapter")
            # Otherwise the adapter would be loaded with its base model's chat template.
            session.source.export_tokenizer(draft / "adapter", session.template_arguments)
        (draft / "README.md").write_text(card, encoding="utf-8")
        copy_user_files(path, draft)
        atomic.publish(path)

    session.world.write_on_main(write, actor.weights())
