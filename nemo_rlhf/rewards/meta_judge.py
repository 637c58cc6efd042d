"""A language model as the judge of its own judgments (arXiv 2407.19594, section 2.2)."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.templates import conversation_values
from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Conversation, Message, Prompt, Sample, Tokens, Verdict
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.pairwise import Matchup, PairwiseJudge
from nemo_rlhf.rewards.settings import MetaJudgeSettings
from nemo_rlhf.rewards.user_function import FUNCTION_NAME
from nemo_rlhf.seeds import derive_seed


class MetaJudge:
    def __init__(self, settings: MetaJudgeSettings, judge: Judge, model: ChatModel) -> None:
        if settings.hide_scores and FUNCTION_NAME.fullmatch(judge.settings.parser or ""):
            raise UserError(
                "A function as judge.parser cannot tell where a score stands, so it cannot be hidden from the "
                "meta-judge. Give a regular expression, or set meta_judge.hide_scores=false."
            )
        self._settings, self._judge, self._chat = settings, judge, model.chat
        self._compare = PairwiseJudge("meta_judge", settings, model, self._context("", ""))
        self.stop_ids = model.chat.stop_ids
        self.template = self._compare.template
        self.overhead = self._compare.overhead + 2 * judge.settings.max_new_tokens

    def __call__(
        self, prompts: Sequence[Prompt], samples: Sequence[Sample], seeds: Sequence[int]
    ) -> list[list[Verdict]]:
        """For each sample, a verdict on every two of its finished judgments in both orders."""
        meetings = [(i, m, n) for i, one in enumerate(samples) for m, n in permutations(one.score.finished, 2)]
        contexts = [self._context(p.conversation, s.reply.text) for p, s in zip(prompts, samples, strict=True)]
        shown = [[self._shown(judgment.text) for judgment in sample.score.judgments] for sample in samples]
        scores = self._compare(
            [Matchup(contexts[i], shown[i][m], shown[i][n]) for i, m, n in meetings],
            [derive_seed(seeds[i], m, n) for i, m, n in meetings],
        )
        verdicts: list[list[Verdict]] = [[] for _ in samples]
        for (i, m, n), score in zip(meetings, scores, strict=True):
            texts = [judgment.text for judgment in score.judgments]
            verdicts[i].append(Verdict(m, n, score.value, texts, score.missing_because))
        return verdicts

    def judge_prompt(self, prompt: Prompt, sample: Sample) -> tuple[list[Message], Tokens]:
        """What the sample's judgments were written in answer to."""
        messages = self._judge.prompt(prompt.conversation, sample.reply.text)
        return messages, self._chat.prompt_tokens(messages)

    def _context(self, conversation: Conversation, reply: str) -> dict[str, Any]:
        judge_prompt = self._judge.prompt(conversation, reply)[0]["content"]
        return conversation_values(conversation) | {"response": reply, "judge_prompt": judge_prompt}

    def _shown(self, judgment: str) -> str:
        return self._judge.parser.without_scores(judgment) if self._settings.hide_scores else judgment
