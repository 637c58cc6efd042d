"""Templates of the kinds that real models have, and what is trained under them."""

from datetime import date

import pytest
import runs
import tiny
import torch
from ranks import on_ranks
from scripted import QUESTION, Scripted, given, here, model_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.methods import METHODS
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.chat_choice import chat_of
from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.settings import JudgeSettings

EMPTY = "<think>\n\n</think>\n\n"
# Behaves like Qwen3's: earlier replies lose their thinking, and the last one always has a block.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.rpartition('</think>')[2].lstrip() }}"
    f"{{% else %}}{{{{ '' if '</think>' in m.content else {EMPTY!r} }}}}{{{{ m.content }}}}{{% endif %}}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    f"{{{{ {EMPTY!r} if reasons is false else '' }}}}{{% endif %}}"
)
# Like DeepSeek-R1's: the prompt opens the block, and no reply keeps its thinking.
OPENING = tiny.CHATML.replace("m.content", "m.content.rpartition('</think>')[2]").replace("ant\n", "ant\n<think>\n")
# Like DeepSeek-V4's: the prompt opens the block, and a reply is written after an empty one, whatever it holds.
EMPTY_FIRST = tiny.CHATML.replace("ant\n", "ant\n<think>").replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' else '' }}{{ m.content }}"
)
# Like Mistral's: the system's message goes with the last of the user's, and is lost once that is answered.
MOVING = tiny.INST.replace("in messages", "in messages if m.role != 'system'").replace(
    "[INST] ", "[INST] {{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' else '' }}"
)


def dialogue(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


SYSTEM = {"role": "system", "content": "S"}
THOUGHTFUL = dialogue("Q", "<think>\nHm.\n</think>\n\nA", "R", "B")


def tokenizer_with(template, special_tags=False):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special_tags)
    tokenizer.chat_template = template
    return tokenizer


def demonstration(folder, chat, messages):
    path = tiny.write_rows(folder / "rows.jsonl", [{"messages": messages}])
    (example,) = Datasets(chat, 999, here).demonstrations(read_rows(path))
    return example


@pytest.mark.parametrize(
    "template", [tiny.INST, tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")]
)
def test_without_a_system_role_its_message_begins_the_users(template):
    chat = Chat(tokenizer_with(template), [2])
    assert chat.prompt_tokens([SYSTEM, *dialogue("Q")]).tolist() == chat.prompt_tokens(dialogue("S\n\nQ")).tolist()


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"reasons": False}])
def test_a_template_that_rewrites_earlier_turns_is_applied_to_the_whole_with_its_arguments(special_tags, arguments):
    tokenizer = tokenizer_with(FORGETFUL, special_tags)
    chat = Chat(tokenizer, [2], arguments=arguments)
    expected = tokenizer.apply_chat_template(THOUGHTFUL[:3], add_generation_prompt=True, **arguments)["input_ids"]
    assert chat.prompt_tokens(THOUGHTFUL[:3]).tolist() == expected
    assert "Hm" not in chat.decode(expected)

    sampler = Scripted(chat, ["Score: 1"])
    Judge(JudgeSettings(num_judgments=1), model_of(sampler))([QUESTION], given("A"), [0])
    assert chat.decode(sampler.requests[0].prompt).endswith(EMPTY) == bool(arguments)


@pytest.mark.parametrize(("template", "block"), [(FORGETFUL, EMPTY), (OPENING, "<think>\n</think>\n\n")])
def test_a_direct_score_comes_after_a_closed_think_block(template, block):
    sampler = Scripted(Chat(tokenizer_with(template), [2]))
    Judge(JudgeSettings(max_new_tokens=0, num_judgments=1), model_of(sampler))([QUESTION], given("A"), [0])
    assert sampler.read_after[0].endswith(f"assistant\n{block}Score:")


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (tiny.CHATML, ["<think>\nHm.\n</think>\n\nA<|im_end|>B<|im_end|>"]),
        (FORGETFUL, ["<think>\nHm.\n</think>\n\nA<|im_end|>", f"{EMPTY}B<|im_end|>"]),
        (OPENING, ["Hm.\n</think>\n\nA<|im_end|>", "</think>\n\nB<|im_end|>"]),
        (EMPTY_FIRST, ["Hm.\n</think>\n\nA<|im_end|>", "</think>B<|im_end|>"]),
        (MOVING, [" <think>\nHm.\n</think>\n\nA<|im_end|>", " B<|im_end|>"]),
    ],
    ids=["appending", "forgetful", "opening", "empty first", "moving"],
)
def test_every_reply_is_learned_after_the_prompt_that_sampling_would_have(tmp_path, template, learned):
    chat, messages = Chat(tokenizer_with(template), [2]), [SYSTEM, *THOUGHTFUL]
    example = demonstration(tmp_path, chat, messages)
    texts = list(zip(example.completions, example.learned, strict=True))
    assert [chat.decode(tokens[own]) for tokens, own in texts] == learned
    prompts = [
        [*example.prompt, *tokens[:place]]
        for tokens, own in texts
        for place in range(len(own))
        if own[place] and not (place and own[place - 1])
    ]
    assert prompts == [chat.prompt_tokens(messages[:turns]).tolist() for turns in (2, 4)]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), tokenizer_with(None))


def named_chat(path, *overrides, is_main_model=True):
    config = load_config(METHODS["sft"], [f"model.path={path}", "data.train=t", *overrides])
    return chat_of(ModelFiles(str(path)), config.model, date.today(), is_main_model)


def test_a_template_is_named_as_a_built_in_or_as_another_model(base_model, files):
    def asked(*arguments, **options):
        chat = named_chat(*arguments, **options)
        return chat.decode(chat.prompt_tokens(dialogue("Q")))

    chatml = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert asked(base_model, "model.chat_template=plain") == "User:\nQ<|im_end|>\nAssistant:\n"
    assert asked(base_model, "model.chat_template=chatml") == chatml
    assert asked(base_model, f"model.chat_template={files}/model") == chatml
    assert asked(files / "model", "model.chat_template=plain", is_main_model=False) == chatml


def test_a_template_or_an_argument_that_cannot_work_is_refused(base_model, tmp_path):
    (tmp_path / "foreign.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|eot_id|>"))
    for overrides, cause in {
        "": r"no chat template\. Name one as model\.chat_template",
        f"model.chat_template={tmp_path}/foreign.jinja": "eot_id.*not a token",
        "model.chat_template=plain model.chat_template_kwargs.reasons=false": "reasons is not an argument",
        "model.chat_template=plain model.chat_template_kwargs.add_generation_prompt=false": "not an argument",
    }.items():
        with pytest.raises(UserError, match=cause):
            named_chat(base_model, *overrides.split())


def train_on_dialogues(world, files, folder, settings):
    runs.train(world, files, folder / "sft", settings, "sft")
    with pytest.raises(UserError, match=r"contents of chat\.template"):
        runs.train(
            world, files, folder / "sft", settings.replace("model.chat_template_kwargs.reasons=false", ""), "sft"
        )
    judging = (
        f"rewards=[judge] judge.model={folder}/sft/model judge.template={files}/judge.jinja judge.max_new_tokens=0"
    )
    with runs.spy(Chat, "__init__") as opened:
        runs.train(
            world,
            files,
            folder / "grpo",
            f"{settings} {judging} judge.min_accuracy=0 generation.num_responses=2",
            "grpo",
        )
    assert [call.args[-1] for call in opened.call_args_list] == [{"reasons": False}] * 2


def test_a_base_model_learns_every_turn_and_its_export_has_the_named_template(base_model, files, tmp_path):
    hostile = "${oc.env:HOME} {{ 7 * 7 }} {% raw %}"
    dialogues = [THOUGHTFUL, dialogue(hostile, "A", "R", "B", "S", "C")]
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": one} for one in dialogues])
    (tmp_path / "own.jinja").write_text(FORGETFUL)
    settings = f"""
        model.path={base_model} model.chat_template={tmp_path}/own.jinja model.chat_template_kwargs.reasons=false
        data.train={path} data.validation={path}
    """
    on_ranks(1, train_on_dialogues, files, tmp_path, settings)

    tokenizer, model = (
        AutoTokenizer.from_pretrained(tmp_path / "sft/model"),
        AutoModelForCausalLM.from_pretrained(base_model),
    )
    assert tokenizer.chat_template.endswith(FORGETFUL)
    # The export's template has the run's arguments as its defaults.
    exported = tokenizer.apply_chat_template(dialogue("Q"), add_generation_prompt=True, tokenize=False)
    assert exported == f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{EMPTY}"
    losses = []
    for messages, turn in ((one, turn) for one in dialogues for turn in range(1, len(one), 2)):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, reasons=False)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(messages[turn]["content"] + "<|im_end|>"))
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    # Both rows are fewer than a batch, and each is used once.
    assert runs.logged(tmp_path / "sft", "train/batch_size") == [(1, 2)]
    for name in ("train/loss", "val/loss"):
        assert runs.logged(tmp_path / "sft", name)[0][1] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert hostile in {row["prompt"][0]["content"] for row in tiny.read_rows(tmp_path / "grpo/rollouts/step_0.jsonl")}
