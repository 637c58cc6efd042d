"""A language model as the judge of one reply at a time (arXiv 2401.10020, section 2.2)."""

from collections.abc import Sequence
from typing import Any

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.templates import Template, conversation_values
from nemo_rlhf.records import Completion, Conversation, Message, Prompt, Score
from nemo_rlhf.rewards.expected_score import ExpectedScore
from nemo_rlhf.rewards.grader import Grader, ServerGrader
from nemo_rlhf.rewards.names import NOT_APPLICABLE
from nemo_rlhf.rewards.score_parser import ScoreParser
from nemo_rlhf.rewards.server import Server
from nemo_rlhf.rewards.settings import JudgeSettings, ReferenceJudgeSettings


class JudgePrompt:
    def __init__(self, settings: JudgeSettings, group: str = "judge") -> None:
        self._settings = settings
        self.template = Template(f"{group}.template", settings.template, settings.BUILT_IN)
        shown = {"reference": "another"} if isinstance(settings, ReferenceJudgeSettings) else {}
        self.template.require(self._values("?", "a reply", "an answer"), response="another", **shown)

    def __call__(self, conversation: Conversation, reply: str, reference: Any = "") -> list[Message]:
        return self.template(**self._values(conversation, reply, reference))

    def _values(self, conversation: Conversation, reply: str, reference: Any) -> dict[str, Any]:
        texts = {"response": reply, "reference": reference}
        return conversation_values(conversation) | self._settings.template_values | texts


class Judge:
    """With `ReferenceJudgeSettings` it is shown the row's right answer too, and passes over the rows that have none."""

    def __init__(self, settings: JudgeSettings, model: ChatModel | Server, group: str = "judge") -> None:
        self.settings = settings
        self.prompt = JudgePrompt(settings, group)
        self.parser = ScoreParser(settings, group)
        self.template = self.prompt.template
        self._grade: Grader | ServerGrader
        if isinstance(model, Server):
            self._grade = ServerGrader(settings, model, self.parser)
        else:
            expect = ExpectedScore(model.sampler, model.chat.numeral_tokens(), settings.min_score, settings.max_score)
            self._grade = Grader(settings, model, self.parser, expect)
        self.overhead = self._grade.overhead(self.prompt("", ""))

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[Completion], seeds: Sequence[int]) -> list[Score]:
        cases = [
            (one.conversation, reply.text, self._reference(one)) for one, reply in zip(prompts, replies, strict=True)
        ]
        due = [place for place, (*_, reference) in enumerate(cases) if reference is not None]
        scores = self._grade(lambda case: self.prompt(*case), [cases[n] for n in due], [seeds[n] for n in due])
        by_place = dict(zip(due, scores, strict=True))
        return [by_place.get(place, Score(None, missing_because=NOT_APPLICABLE)) for place in range(len(cases))]

    def _reference(self, prompt: Prompt) -> Any:
        return prompt.columns.get(self.settings.column) if isinstance(self.settings, ReferenceJudgeSettings) else ""
