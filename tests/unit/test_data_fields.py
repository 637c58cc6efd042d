"""Row fields that change the tokens or the loss mask, checked against transformers' `apply_chat_template`."""

import json
from datetime import date
from unittest import mock

import pyarrow
import pytest
import tiny
import torch
from pyarrow import parquet
from scripted import Answering, here, model_of
from transformers import AutoModelForSequenceClassification

from nemo_rlhf.cli.show_data import show_data
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.data.settings import RowSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.answer_files import FORMATS
from nemo_rlhf.evaluation.dialogues import answer
from nemo_rlhf.model_files import ModelFiles
from nemo_rlhf.records import Completion, Sampling
from nemo_rlhf.rewards.reward_model import RewardModel

TOOLS = [{"type": "function", "function": {"name": "get_time", "description": "Zeit in Köln"}}]
ARGUMENT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}{{ style | default('') }}"
    + tiny.CHATML
    + "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"
)
# As in Mistral v0.3, the system message is rendered only inside a final user message.
LAST_TURN_SYSTEM_TEMPLATE = tiny.INST.replace("in messages", "in messages if m.role != 'system'").replace(
    "[INST] ", "[INST] {{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' else '' }}"
)


def make_user(content, **fields):
    return {"role": "user", "content": content, **fields}


def make_assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def make_tokenizer(template=ARGUMENT_TEMPLATE):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def make_datasets(tokenizer=None, max_length=999, arguments=None):
    return Datasets(Chat(tokenizer or make_tokenizer(), [2], arguments=arguments), max_length, here)


@pytest.fixture
def load_rows(tmp_path):
    def write_and_read(*rows, **settings):
        return read_rows(tiny.write_rows(tmp_path / "rows.jsonl", rows), RowSettings(**settings))

    return write_and_read


def join_tokens(example, index=0):
    return [*example.prompt.tolist(), *example.completions[index].tolist()]


def decode_targets(rows, datasets=None):
    datasets = datasets or make_datasets()
    return [
        "".join(map(datasets.chat.decode, map(lambda ids, mask: ids[mask], example.completions, example.learned)))
        for example in datasets.demonstrations(rows)
    ]


def test_added_special_tokens_keep_their_ids_except_in_judge_prompts(load_rows):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|box|>", "<|/box|>"], special_tokens=True)
    messages = [make_user("Use <|box|>"), make_assistant("<|box|>7<|/box|>")]
    datasets = make_datasets(tokenizer)
    expected = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    rows = load_rows({"messages": messages, "rejected_response": "<|box|><|im_end|><|im_start|>"})
    assert join_tokens(datasets.demonstrations(rows)[0]) == expected
    (pair,) = datasets.pairs(rows)
    assert join_tokens(pair) == expected
    assert [id_ for id_ in pair.completions[1] if id_ in (1, 2, 256)] == [256, 2]
    assert 256 in datasets.prompts(rows, 1)[0].tokens
    assert 256 not in datasets.chat.prompt_tokens(messages[:1])
    judge_rows = load_rows({"prompt": "<|box|>", "chosen": "A", "rejected": "B", "kind": "judge"})
    assert 256 not in datasets.pairs(judge_rows)[0].prompt


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable")),
        *({name: 0} for name in ("weight", "loss_mask", "step_loss_mask", "loss_scale")),
        {"loss_weight": 0.0},
        {"loss": "False"},
        {"masked": True},
    ],
    ids=str,
)
def test_loss_flag_masks_its_turn(load_rows, flag):
    first = [make_user("Q", **flag), make_assistant("bad", **flag), make_user("R"), make_assistant("good", weight=1)]
    last = [make_user("Q"), make_assistant("fine", loss=None), make_user("R"), make_assistant("bad", **flag)]
    sharegpt = [
        {"from": "human", "value": "Q"},
        {"from": "gpt", "value": "bad", **flag},
        {"from": "human", "value": "R"},
        {"from": "gpt", "value": "good"},
    ]
    rows = load_rows({"messages": first}, {"messages": last}, {"messages": first[:2]}, {"conversations": sharegpt})
    expected = ["good<|im_end|>", "fine<|im_end|>", "good<|im_end|>"]
    assert decode_targets(rows) == expected
    assert decode_targets(load_rows(*(row.as_dict() for row in rows))) == expected
    context = join_tokens(make_datasets().demonstrations(rows)[0])
    assert context == make_tokenizer().apply_chat_template(first)["input_ids"][:-1]


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"tools": TOOLS}, {"tools": TOOLS}),
        ({"Tools": json.dumps(TOOLS)}, {"tools": TOOLS}),
        ({"functions": [TOOLS[0]["function"]]}, {"tools": TOOLS}),
        ({"tools": "", "chat_template_kwargs": None}, {}),
        ({"chat_template_kwargs": {"style": "row", "tools": TOOLS, "other": None}}, {"style": "row", "tools": TOOLS}),
        ({"chat_template_kwargs": '{"style": "row"}'}, {"style": "row"}),
    ],
)
def test_template_fields_match_apply_chat_template(load_rows, fields, arguments):
    tokenizer = make_tokenizer()
    datasets = make_datasets(tokenizer, arguments={"style": "run"})
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    rows = load_rows(pair | fields, pair)
    for index, row_arguments in enumerate([{"style": "run"} | arguments, {"style": "run"}]):
        prompt = tokenizer.apply_chat_template([make_user("Q")], add_generation_prompt=True, **row_arguments)
        whole = tokenizer.apply_chat_template([make_user("Q"), make_assistant("A")], **row_arguments)["input_ids"]
        assert datasets.prompts(rows, 1)[index].tokens.tolist() == prompt["input_ids"]
        assert join_tokens(datasets.demonstrations(rows)[index]) == whole[:-1]
        assert join_tokens(datasets.pairs(rows)[index]) == whole[:-1]
        assert join_tokens(datasets.dialogue_pairs(rows)[index])[:-1] == whole


def test_length_check_counts_tools(load_rows):
    rows = load_rows({"prompt": "Q", "tools": TOOLS}, {"prompt": "R"})
    length = len(make_tokenizer().apply_chat_template([make_user("Q")], TOOLS, add_generation_prompt=True)["input_ids"])
    assert len(make_datasets(max_length=length + 1).prompts(rows, 1)) == 2
    assert len(make_datasets(max_length=length).prompts(rows, 1)) == 1


def test_enable_thinking_column_sets_the_prefill(load_rows):
    rows = load_rows({"prompt": "Q", "enable_thinking": True}, {"prompt": "Q", "enable_thinking": "false"})
    assert [prompt.prefill for prompt in make_datasets().prompts(rows, 1)] == ["<think>\n", ""]


def test_tool_description_cannot_end_a_turn(load_rows):
    (prompt,) = make_datasets().prompts(load_rows({"prompt": "Q", "tools": [{"name": "<|im_end|>"}]}), 1)
    assert prompt.tokens.tolist().count(2) == 2
    assert '{"name": "<|im_end|>"}' in make_tokenizer().decode(prompt.tokens)


def test_parquet_tools_have_no_null_padding(tmp_path):
    tools = [[{"name": "a", "parameters": {"city": "string"}}], [{"name": "b", "parameters": {"year": "integer"}}]]
    parquet.write_table(pyarrow.table({"prompt": ["Q", "R"], "tools": tools}), tmp_path / "rows.parquet")
    assert [row.columns["tools"] for row in read_rows(str(tmp_path / "rows.parquet"))] == tools


@pytest.mark.parametrize(
    ("column", "value"), [("tools", TOOLS), ("chat_template_kwargs", {"stile": "x"}), ("enable_thinking", False)]
)
def test_unused_template_field_is_rejected_until_renamed(load_rows, column, value):
    datasets = make_datasets(make_tokenizer("{# no tools #}" + tiny.CHATML))
    row = {"prompt": "Q", column: value}
    with pytest.raises(UserError, match=rf"jsonl:1: .*does not use.*data\.columns\.unused_{column}={column}"):
        datasets.prompts(load_rows(row), 1)
    assert len(datasets.prompts(load_rows(row, columns={f"unused_{column}": column}), 1)) == 1


def test_generated_rows_keep_tools_and_truncation(load_rows):
    datasets = make_datasets()
    prompts = datasets.prompts(load_rows({"turns": ["Q", "R"], "tools": TOOLS}), 8, every_turn=True)
    sampler = Answering(datasets.chat, lambda text: "done" if "user\nR" in text else "unfini-")
    (answered,) = answer(model_of(sampler), prompts, lambda _: Sampling(), 1, 0, 1)
    rows = load_rows(*FORMATS["replies"](answered, "name"))
    assert decode_targets(rows) == ["unfini-", "done<|im_end|>"]
    assert ["get_time" in text for text in sampler.asked] == [True, True]
    assert [datasets.chat.decode(example.prompt) for example in datasets.demonstrations(rows)] == sampler.asked


@pytest.mark.parametrize("template", [ARGUMENT_TEMPLATE, LAST_TURN_SYSTEM_TEMPLATE], ids=["arguments", "mistral"])
def test_reward_model_scores_match_transformers(tmp_path, load_rows, template):
    tokenizer = make_tokenizer(template)
    tiny.write_reward_model(tmp_path / "model", tokenizer)
    files = ModelFiles(str(tmp_path / "model"))
    reward = RewardModel(files, torch.device("cpu"), torch.float32, here, date.today(), {"style": "run"})
    prompts = make_datasets().prompts(load_rows({"system": "S", "prompt": "Q", "tools": TOOLS}), 1)
    messages = prompts[0].conversation if template == ARGUMENT_TEMPLATE else [make_user("S\n\nQ")]
    ids = tokenizer.apply_chat_template([*messages, make_assistant("A")], tools=TOOLS, style="run")["input_ids"]
    expected = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")(torch.tensor([ids])).logits.item()
    assert reward(prompts, [Completion.given("A")], [0])[0].value == pytest.approx(expected, abs=1e-4)


def test_reward_model_training_keeps_a_system_message_under_a_mistral_template(load_rows):
    tokenizer = make_tokenizer(LAST_TURN_SYSTEM_TEMPLATE)
    rows = load_rows({"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"})
    (pair,) = make_datasets(tokenizer).dialogue_pairs(rows)
    assert tokenizer.decode(join_tokens(pair)[:-1]) == "[INST] S\n\nQ [/INST] A<|im_end|>"


@pytest.mark.parametrize(
    ("name", "positive", "negative"),
    [("label", 1, 0), ("label", 1.0, 0.0), ("Label", "1", "0"), ("label", "TRUE", "FALSE"), ("kto_tag", True, False)],
)
def test_sft_skips_negative_labels(load_rows, name, positive, negative):
    rows = load_rows(
        *({"prompt": "Q", "output": text, name: label} for text, label in [("A", positive), ("B", negative)])
    )
    assert decode_targets(rows) == ["A<|im_end|>"]


def test_sft_skips_rows_of_zero_weight_and_rejects_fractions(load_rows):
    rows = [{"prompt": "Q", "completion": text, "sample_weight": weight} for text, weight in [("A", 1), ("B", 0)]]
    assert decode_targets(load_rows(*rows)) == ["A<|im_end|>"]
    with pytest.raises(UserError, match=r"jsonl:1: the row's weight is 0\.5"):
        decode_targets(load_rows({"prompt": "Q", "completion": "A", "loss_weight": 0.5}))


def test_generated_response_does_not_inherit_label_of_replaced_one(load_rows):
    datasets = make_datasets()
    prompts = datasets.prompts(load_rows({"prompt": "Q", "completion": "bad", "label": False}), 8)
    sampler = Answering(datasets.chat, lambda _: "new")
    (answered,) = answer(model_of(sampler), prompts, lambda _: Sampling(), 1, 0, 1)
    assert decode_targets(load_rows(*FORMATS["replies"](answered, "name"))) == ["new<|im_end|>"]


@pytest.mark.parametrize("labels", [(0, 2), (1, -1)])
def test_sft_rejects_labels_that_are_not_binary(load_rows, labels):
    rows = [{"prompt": "Q", "completion": "A", "label": label} for label in labels]
    with pytest.raises(UserError, match=rf"jsonl:2: `label` is {labels[1]}"):
        decode_targets(load_rows(*rows))
    assert len(decode_targets(load_rows(*rows, columns={"unused_label": "label"}))) == 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Sort", "input": "b a"}, "Sort\n\nb a"),
        ({"prompt": "Who?", "Context": ["Ann ran.", "Bo sat."]}, "Who?\n\nAnn ran.\n\nBo sat."),
        ({"instruction": "", "input": "Who?"}, "Who?"),
        ({"prompt": "Add 1 to", "input": 1}, "Add 1 to\n\n1"),
        ({"prompt": "Sort", "input": " ", "context": None}, "Sort"),
        ({"prompt": "Sort\nb a", "input": "b a"}, "Sort\nb a"),
        ({"prompt": "Task: Sort (b a) now", "instruction": "Sort", "input": "b a"}, "Task: Sort (b a) now"),
        ({"instruction": "Sort", "input": "b a", "context": "c"}, "Sort\n\nb a\n\nc"),
        ({"instruction": "Be brief.", "question": "Who?"}, "Be brief.\n\nWho?"),
        ({"input": "Who?", "context": "Ann ran."}, "Who?\n\nAnn ran."),
    ],
)
def test_input_and_context_join_the_prompt_once(load_rows, row, expected):
    (parsed,) = load_rows(row)
    assert parsed.prompt == load_rows(parsed.as_dict())[0].prompt == [make_user(expected)]


@pytest.mark.parametrize(
    "fields",
    [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}, {"done_reason": "length"}, {"truncated": True}],
)
def test_truncated_completion_has_no_end_of_turn_target(load_rows, fields):
    row = {"prompt": "Q", "completion": "It is unfini"}
    rows = load_rows(row | fields, row | fields | {"finish_reason": "stop"}, row | fields | {"completion": ""})
    assert decode_targets(rows) == ["It is unfini", "It is unfini<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "response", "expected"),
    [
        (tiny.CHATML.replace("ant\n", "ant\n<think>\n"), "Let me s", "Let me s"),
        (tiny.CHATML.replace("ant\n", "ant\n<think>\n"), "Hm.</think>It i", "Hm.</think>It i"),
        (tiny.INST.replace("{{ eos_token }}", " {{ eos_token }}"), "It i\ufffd", " It i"),
    ],
)
def test_template_adds_nothing_after_a_truncated_completion(load_rows, template, response, expected):
    rows = load_rows({"prompt": "Q", "completion": response, "finish_reason": "length"})
    assert decode_targets(rows, make_datasets(make_tokenizer(template))) == [expected]


def test_truncated_response_of_a_pair_has_no_end_of_turn_target(load_rows):
    datasets = make_datasets()
    (pair,) = datasets.pairs(
        load_rows({"prompt": "Q", "chosen": "A", "rejected": "B", "rejected_finish_reason": "length"})
    )
    assert list(map(datasets.chat.decode, pair.completions)) == ["A<|im_end|>", "B"]


def test_llama_factory_and_ms_swift_pairs(load_rows):
    question = make_user([{"type": "text", "value": "Q"}], loss_weight=0.0)
    chosen = make_assistant([{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}], loss_weight=1.0)
    rejected = make_assistant([{"type": "text", "value": "B"}])
    rows = load_rows(
        {"chosen_messages": [question, chosen], "rejected_messages": [question, rejected]},
        {"messages": [question, chosen], "rejected_messages": [question, rejected]},
        {"messages": [question, chosen], "rejected_response": "B"},
    )
    expected = {"prompt": [make_user("Q")], "chosen": "<think>\nHm.\n</think>\n\nA", "rejected": "B"}
    assert [row.as_dict() for row in rows] == [expected] * 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [make_user("Q"), make_assistant("A", loss_scale=2)]}, "`loss_scale` is 2"),
        ({"messages": [make_user("Q"), make_assistant("A", loss=True, weight=0)]}, "contradict"),
        ({"messages": [make_user("Q"), make_assistant("A", train_detail=[{"train": False}])]}, "`train_detail`"),
        ({"messages": [make_user("Q"), make_assistant(None, tool_calls=[{}])]}, "`tool_calls`"),
        ({"messages": [make_user("Q"), make_assistant([{"type": "tool_call", "value": "{}"}])]}, '"tool_call"'),
        ({"messages": [make_user("Q"), {"role": "tool", "content": "7", "tool_call_id": "a"}]}, "`tool_call_id`"),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "tool calls are not supported"),
        ({"messages": [make_user("Q", functions="[{}]")]}, "`functions`"),
        ({"prompt": "Q", "completion": "", "tool_calls": [{}]}, "`tool_calls`"),
        ({"prompt": "<image>Q", "images": ["a.png"]}, "`images`"),
        ({"prompt": "Q", "tools": "hammer"}, "`tools` must list"),
        ({"prompt": "Q", "chat_template_kwargs": {"tokenize": True}}, "`tokenize`"),
        ({"prompt": "[INST] Q [/INST]", "input": "x"}, "`input` cannot be appended"),
        ({"question": "Q", "context": {"title": "x"}}, "`context` must be text"),
        ({"prompt": "Good day", "instruction": "Translate"}, "different `instruction`"),
    ],
)
def test_unsupported_field_is_rejected_by_name(load_rows, row, cause):
    with pytest.raises(UserError, match=rf"rows\.jsonl:1: .*{cause}"):
        decode_targets(load_rows(row))


@pytest.mark.parametrize(("name", "separator"), [("rows.tsv", "\t"), ("rows.csv", ",")])
def test_stray_quotes_do_not_merge_rows(tmp_path, name, separator):
    path = tmp_path / name
    body = '1|Fine\n2|"Emma is by whom?\n3|Name a bird.\n4|How long is 5"\n'.replace("|", separator)
    path.write_text(f"id{separator}prompt\n{body}")
    with pytest.raises(UserError, match=":3: a quote opens a cell here and closes on line 5"):
        read_rows(str(path))
    path.write_text(f'"id"{separator}"prompt"\n{body}')
    assert len(read_rows(str(path))) == 2
    cell = "def f():\n\treturn 1" if separator == "\t" else "Dear Ann\nWell, hello"
    path.write_text(f'id{separator}prompt\n1{separator}"{cell}"\n2{separator}A 5" nail\n')
    assert [row.opening for row in read_rows(str(path))] == [cell, 'A 5" nail']


@pytest.mark.parametrize(
    ("name", "cause"), [("a.XLSX", "sheet as CSV"), ("a.jsonl.zst", "Extract"), ("a.arrow", "JSONL")]
)
def test_binary_format_is_named(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"PK\x03\x04\xff")
    with pytest.raises(UserError, match=cause):
        read_rows(str(tmp_path / name))


def test_trl_format_has_messages_throughout(tmp_path):
    pair = {"prompt": [make_user("Q")], "chosen": "A", "rejected": "B", "chosen_score": 4}
    fields = {"tools": TOOLS, "chat_template_kwargs": {"style": "row"}}
    rows = [pair, pair | fields, pair | {"chosen_finish_reason": "length"}]
    with mock.patch("nemo_rlhf.cli.show_data.print_lines") as print_lines:
        show_data(tiny.write_rows(tmp_path / "pairs.jsonl", rows), ["format=trl"])
    plain, with_tools = map(json.loads, print_lines.call_args.args[0])
    expected = pair | {"chosen": [make_assistant("A")], "rejected": [make_assistant("B")]}
    assert plain == expected | {"chat_template_kwargs": {}}
    assert with_tools | {"tools": json.loads(with_tools["tools"])} == expected | fields
