"""`nemo-rlhf evaluate arena`. One model is in memory at a time."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nemo_rlhf.cli.evaluate import publisher
from nemo_rlhf.cli.output import as_fields, table
from nemo_rlhf.cli.rewards import RewardBuilder
from nemo_rlhf.cli.session import Session, prompts_per_chunk
from nemo_rlhf.cli.tool_schemas import EvaluateArenaConfig
from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.rows import Row, read_rows
from nemo_rlhf.engines.memory import DeviceMemory
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.answer_files import get_prompt_key, is_benchmark_file, read_answers
from nemo_rlhf.evaluation.arena import Referee, Standings, by_model, by_reward, play, standings
from nemo_rlhf.evaluation.dialogues import Answered, answer
from nemo_rlhf.evaluation.reasoning import align_responses
from nemo_rlhf.evaluation.validation import describe_sampling, get_sampling_fields
from nemo_rlhf.records import Completion, Prompt, as_tokens
from nemo_rlhf.rewards.names import JUDGES, parse_entry
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

Answers = dict[str, Completion]
"""By the key of the prompt that each answers."""

STYLES = {"win_rate": ".1%", "length_controlled_win_rate": ".1%", "elo": ".0f", "length": ".0f"}
HEADINGS = ("win rate", "length-controlled", "Elo", "characters")


def evaluate_arena(config: EvaluateArenaConfig, world: World) -> None:
    publish = publisher(config, world)
    rows = {get_prompt_key(row.prompt, row.columns): row for row in read_rows(config.data.path, config.data)}
    prompts = {
        key: Prompt(row.prompt, as_tokens([]), row.columns, row.prompt_was_text, source_fields=row.source_fields)
        for key, row in rows.items()
    }
    players = [_player(config, number, list(rows.values()), world) for number in range(len(config.arena.players))]
    referee, chunk = _referee(config, list(prompts.values()), world)

    answers = [player() for player in players]
    if not (keys := [key for key in prompts if all(key in own for own in answers)]):
        raise UserError("No prompt is short enough for all the players.")
    answer_files = list(filter(_is_answer_file, config.arena.players))
    # A reward may check the think block, but only if every player's answers have theirs.
    keeps_reasoning = parse_entry(config.referee).name not in JUDGES and not any(map(is_benchmark_file, answer_files))
    by_prompt = [align_responses([player[key] for player in answers], keeps_reasoning) for key in keys]
    replies = list(zip(*by_prompt, strict=True))
    first_wins = play([prompts[key] for key in keys], replies, referee, config.trainer.seed, chunk)
    result = standings(first_wins, np.array([[len(reply.text) for reply in own] for own in replies], dtype=float).T)
    names = [
        f"{name} ({number + 1})" if config.arena.players.count(name) > 1 else name
        for number, name in enumerate(config.arena.players)
    ]
    text = _as_text(result, names, len(keys))
    fields = _as_json(result, names, len(keys))
    if len(answer_files) < len(players):
        text += f"\nThe models sampled with {describe_sampling(config.generation)}."
        fields["sampling"] = get_sampling_fields(config.generation)
    publish(text, fields)


def _is_answer_file(player: str) -> bool:
    return player.endswith((".json", ".jsonl"))


def _player(config: EvaluateArenaConfig, number: int, rows: Sequence[Row], world: World) -> Callable[[], Answers]:
    """Checked now, and asked for its answers once all the others have been checked too."""
    name, settings = config.arena.players[number], config.generation
    if _is_answer_file(name):
        return partial(
            dict, zip((get_prompt_key(row.prompt, row.columns) for row in rows), read_answers(name, rows), strict=True)
        )
    session = Session(replace(config.model, path=name), config.trainer, world, setting="arena.players")
    prompts = session.datasets.prompts(rows, settings.max_new_tokens)
    sampler = session.frozen(settings)

    def answers() -> Answers:
        log.info("%s is answering.", name)
        seed, chunk = derive_seed(config.trainer.seed, number), session.prompts_to_answer_at_once(settings, 1)
        with closing(sampler):
            answered = answer(session.chat_model(sampler), prompts, lambda _: settings, 1, seed, chunk)
            return {
                get_prompt_key(one.prompt.conversation, one.prompt.columns): get_whole_turn(one) for one in answered
            }

    def get_whole_turn(answered: Answered) -> Completion:
        """Prepend the `<think>` that the template wrote, since the arena's prompts know no player's template."""
        response = answered.dialogues[0][0].reply
        return replace(response, text=answered.prompt.prefill + response.text)

    return answers


def _referee(config: EvaluateArenaConfig, prompts: list[Prompt], world: World) -> tuple[Referee, int]:
    def named_model() -> ChatModel:
        return Session(config.model, config.trainer, world).load(config.generation)

    builder = RewardBuilder(config, prompts, named_model, config.generation, config.trainer, DeviceMemory(world), world)
    chunk = prompts_per_chunk(config.generation, world)
    if config.referee == "judge":
        return by_model(config.judge, builder.judging_model("judge")), chunk
    return by_reward(builder.weighted([config.referee])), chunk


def _as_text(result: Standings, names: Sequence[str], prompts: int) -> str:
    ranked = sorted(zip(names, result.players, strict=True), key=lambda player: -player[1]["elo"].value)
    players = [(name, *(format(figures[key], STYLES[key]) for key in figures)) for name, figures in ranked]
    matches = [
        (names[m], names[n], *(f"{estimate:.1%}" for estimate in figures.values()))
        for (m, n), figures in result.matches.items()
    ]
    parts = [table([("player", *HEADINGS), *players])]
    if len(names) > 2:
        parts.append(table([("player", "against", *HEADINGS[:2]), *matches]))
    notes = f"{prompts} prompts, in both orders. The first slot won {result.first_slot:.1%}."
    notes += f" {result.undecided} meetings lack a verdict and are left out." * bool(result.undecided)
    return "\n\n".join([*parts, notes])


def _as_json(result: Standings, names: Sequence[str], prompts: int) -> dict[str, Any]:
    return {
        "players": [{"name": name, **as_fields(one)} for name, one in zip(names, result.players, strict=True)],
        "matches": [
            {"player": names[m], "opponent": names[n], **as_fields(one)} for (m, n), one in result.matches.items()
        ],
        **as_fields({"first_slot": result.first_slot}),
        "prompts": prompts,
        "undecided": result.undecided,
    }
