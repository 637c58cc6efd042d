"""Players' answers compared two at a time: win rates, length-controlled win rates and Elo."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.templates import conversation_values
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.intervals import Estimate, bootstrap
from nemo_rlhf.objectives.elo import Array, fit_elo, fit_logistic
from nemo_rlhf.progress import chunks
from nemo_rlhf.protocols import Reward
from nemo_rlhf.records import Completion, Prompt
from nemo_rlhf.rewards.pairwise import Matchup, PairwiseJudge
from nemo_rlhf.rewards.server import Server
from nemo_rlhf.rewards.settings import PairwiseSettings
from nemo_rlhf.seeds import derive_seed

Duel = tuple[Prompt, Completion, Completion]
Referee = Callable[[Sequence[Duel], Sequence[int]], list[float | None]]
"""From duels and their seeds to the probability that each one's first answer is the better."""

ELO_CENTRE, ELO_PER_NAT = 1000, 400 / math.log(10)
# Where the player and the length would explain the wins equally well, as when one is always longer, the length does.
PLAYER_RIDGE, LENGTH_RIDGE = 0.1, 1e-6


@dataclass(frozen=True)
class Standings:
    """`players` has each one's figures against all the others, and `matches` those of one against another."""

    players: list[dict[str, Estimate]]
    matches: dict[tuple[int, int], dict[str, Estimate]]
    first_slot: Estimate
    undecided: int


def by_model(settings: PairwiseSettings, model: ChatModel | Server) -> Referee:
    judge = PairwiseJudge("judge", settings, model, conversation_values(""))

    def referee(duels: Sequence[Duel], seeds: Sequence[int]) -> list[float | None]:
        if isinstance(model, ChatModel):
            model.sampler.clear_cache()
        matchups = [Matchup(conversation_values(prompt.conversation), a.text, b.text) for prompt, a, b in duels]
        return [score.value for score in judge(matchups, seeds)]

    return referee


def by_reward(reward: Reward) -> Referee:
    """Each answer is scored once, however many it meets."""

    def referee(duels: Sequence[Duel], seeds: Sequence[int]) -> list[float | None]:
        entries = {(prompt, first): seed for (prompt, first, _), seed in zip(duels, seeds, strict=True)}
        scores = reward([prompt for prompt, _ in entries], [answer for _, answer in entries], list(entries.values()))
        values = dict(zip(entries, (score.value for score in scores), strict=True))
        met = [(values[prompt, first], values[prompt, second]) for prompt, first, second in duels]
        return [None if a is None or b is None else 0.5 if a == b else float(a > b) for a, b in met]

    return referee


def play(
    prompts: Sequence[Prompt], answers: Sequence[Sequence[Completion]], referee: Referee, seed: int, chunk: int
) -> Array:
    """[prompt, m, n] is the probability that player m beats n when shown first, or NaN. Equal texts tie unseen."""
    first_wins = np.full((len(prompts), len(answers), len(answers)), 0.5)
    for indices in chunks("arena", len(prompts), chunk, "prompt"):
        slots = [
            (index, m, n)
            for index in indices
            for m, n in np.ndindex(len(answers), len(answers))
            if answers[m][index].text != answers[n][index].text
        ]
        duels = [(prompts[index], answers[m][index], answers[n][index]) for index, m, n in slots]
        for slot, value in zip(slots, referee(duels, [derive_seed(seed, *slot) for slot in slots]), strict=True):
            first_wins[slot] = math.nan if value is None else value
    return first_wins


def standings(first_wins: Array, lengths: Array) -> Standings:
    """`lengths` is [prompt, player]. A meeting that lacks a verdict in either order is left out."""
    prompts, players = lengths.shape
    wins = (first_wins + 1 - first_wins.transpose(0, 2, 1)) / 2
    pairs = list(combinations(range(players), 2))
    if any(np.isnan(wins[:, m, n]).all() for m, n in pairs):
        raise UserError(
            "Two of the players have no prompt with a verdict in both orders. The judge's prompts exceed "
            "model.max_seq_length, or it wrote no label with judge.score=sampled, or arena.reward gave None."
        )
    is_met = ~np.isnan(wins) & ~np.eye(players, dtype=bool)
    won, first_slot = np.where(is_met, wins, 0), np.where(is_met, first_wins, 0).sum((1, 2))

    def figures(counts: Array) -> Array:
        total, met = np.tensordot(counts, won, 1), np.tensordot(counts, is_met, 1)
        controlled = np.zeros((players, players))
        for m, n in pairs:
            controlled[m, n] = length_controlled(won[:, m, n], lengths[:, m] - lengths[:, n], counts * is_met[:, m, n])
            controlled[n, m] = 1 - controlled[m, n]
        rate = _share(total, met) * ~np.eye(players, dtype=bool)
        of_players = [
            rate.sum(1) / (players - 1),
            controlled.sum(1) / (players - 1),
            ELO_CENTRE + ELO_PER_NAT * fit_elo(total),
            counts @ lengths / counts.sum(),
        ]
        of_matches = [(rate[pair], controlled[pair]) for pair in pairs]
        return np.hstack([np.ravel(of_players, "F"), np.ravel(of_matches), _share(counts @ first_slot, met.sum())])

    estimates, rates = iter(bootstrap(figures, prompts)), ("win_rate", "length_controlled_win_rate")
    return Standings(
        players=[{name: next(estimates) for name in (*rates, "elo", "length")} for _ in range(players)],
        matches={pair: {name: next(estimates) for name in rates} for pair in pairs},
        first_slot=next(estimates),
        undecided=int(np.isnan(wins).sum()) // 2,
    )


def length_controlled(wins: Array, leads: Array, weights: Array) -> float:
    """σ(θ) of the fit P(win) = σ(θ + φ · tanh(lead in length / its root mean square)), after arXiv 2404.04475."""
    spread = math.sqrt(weights @ leads**2 / max(weights.sum(), 1)) or 1
    features = np.stack([np.ones(len(leads)), np.tanh(leads / spread)], axis=1)
    outcomes = np.concatenate([weights * wins, weights * (1 - wins)])
    theta, _ = fit_logistic(np.concatenate([features, -features]), outcomes, (PLAYER_RIDGE, LENGTH_RIDGE))
    return float(expit(theta))


def _share(part: Array | float, whole: Array | float) -> Array:
    """A resample may hold no meeting of two players, and then favours neither."""
    return np.divide(part, whole, out=np.full(np.shape(part), 0.5), where=np.greater(whole, 0))
