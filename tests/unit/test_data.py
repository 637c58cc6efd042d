import json
import logging
from unittest import mock

import numpy as np
import pytest
import tiny
from scripted import here

from nemo_rlhf.attention.packing import pack
from nemo_rlhf.data.chat import Chat
from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.files import json_line
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.data.settings import RowSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.objectives.losses import LikelihoodLoss

Q, A, B = ({"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: Q\n\nAssistant:"
SYSTEM = {"role": "system", "content": "S"}
PAIR = {"prompt": [Q], "chosen": "A", "rejected": "B"}


def understood(path):
    return [row.as_dict() for row in read_rows(str(path))]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "id": "007", "completion": None}, {"prompt": [Q], "id": "007"}),
        ({"prompt": [SYSTEM, Q], "completion": [A]}, {"prompt": [SYSTEM, Q], "completion": "A"}),
        ({"prompt": "Q", "system": "S"}, {"prompt": [SYSTEM, Q]}),
        ({"prompt": "<|im_start|>user\nQ"}, {"prompt": "<|im_start|>user\nQ"}),
        ({"messages": [Q, A, Q]}, {"prompt": [Q, A, Q]}),
        ({"messages": [Q, A, Q, B]}, {"prompt": [Q, A, Q], "completion": "B"}),
        ({"prompt": "Q", "messages": [SYSTEM, Q, A]}, {"prompt": [SYSTEM, Q], "completion": "A"}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]}, {"prompt": [Q]}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, PAIR),
        ({"chosen": [Q, A], "rejected": [Q, B]}, PAIR),
        ({"prompt": [SYSTEM, Q], "chosen": [Q, A], "rejected": [Q, B]}, PAIR | {"prompt": [SYSTEM, Q]}),
        ({"prompt": "Q", "output": "A"}, {"prompt": [Q], "completion": "A"}),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PAIR),
        ({"instruction": "Q", "input": "", "output": "A"}, {"prompt": [Q], "completion": "A"}),
        ({"instruction": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        (
            {"instruction": "Q", "instances": [{"input": "x", "output": "A"}]},
            {"prompt": [{"role": "user", "content": "Q\n\nx"}], "completion": "A"},
        ),
        (
            {"instruction": "Q", "context": "x", "response": "A"},
            {"prompt": [{"role": "user", "content": "Q\n\nx"}], "completion": "A"},
        ),
        ({"Prompt": "Q", "COMPLETION": "A", "Id": 1}, {"prompt": [Q], "completion": "A", "Id": 1}),
        ({"text": "Q"}, {"prompt": [Q]}),
        ({"input": "Q", "output": "A"}, {"prompt": [Q], "completion": "A"}),
        ({"question": "Q", "answer": "7"}, {"prompt": [Q], "answer": "7"}),
        ({"turns": ["Q", "R"]}, {"prompt": [Q], "later_turns": ["R"]}),
        ({"conversations": [HUMAN, GPT, HUMAN, GPT]}, {"prompt": [Q, A, Q], "completion": "A"}),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B"}}, PAIR),
        (
            {"system": "S", "mask": "bot", "conversations": [HUMAN | {"from": "Bot"}, GPT | {"from": "Agent"}]},
            {"prompt": [SYSTEM, Q], "completion": "A"},
        ),
        ({"prompt": [Q], "chosen_response": A, "rejected_response": B}, PAIR),
        (
            {"prompt": "<extra_id_0>System\n", "chosen_response": "A", "rejected_response": "B"},
            PAIR | {"prompt": "<extra_id_0>System\n"},
        ),
        ({"chosen": f"{HH} A", "rejected": f"{HH} B", "source": "hh"}, PAIR | {"prompt": [Q, A, Q], "source": "hh"}),
        ({"prompt": HH, "chosen": " A", "rejected": " B"}, PAIR | {"prompt": [Q, A, Q]}),
        (
            {"chosen": f"{HH} A\n\nAssistant: x", "rejected": f"{HH} B"},
            PAIR | {"prompt": [Q, A, Q], "chosen": "A\n\nAssistant: x"},
        ),
        ({"chosen": "Q Ab", "rejected": "Q Ac"}, {"prompt": [Q], "chosen": " Ab", "rejected": " Ac"}),
        (
            {"prompt": [Q], "reward_model": {"ground_truth": "7"}},
            {"prompt": [Q], "reward_model": {"ground_truth": "7"}, "answer": "7"},
        ),
        (
            {"messages": [Q, A | {"reasoning_content": "Hm."}]},
            {"prompt": [Q], "completion": "<think>\nHm.\n</think>\n\nA"},
        ),
    ],
)
def test_row_shapes(tmp_path, row, expected):
    assert understood(tiny.write_rows(tmp_path / "rows.jsonl", [row])) == [expected]
    assert understood(tiny.write_rows(tmp_path / "again.jsonl", [expected])) == [expected]


ROWS = [{"prompt": "é\u2028\x85x"}, {"prompt": "two\r\nlines"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("\n".join(LINES), [1, 2]),
        ("\ufeff" + "\r\n".join(LINES) + "\r\n", [1, 2]),
        ("\n \n" + "\n\n".join(LINES) + "\n\n", [3, 5]),
        (json.dumps(ROWS), [1, 1]),
        (json.dumps(ROWS, indent=2), [2, 5]),
    ],
)
def test_files_as_they_are_saved(tmp_path, text, lines):
    (tmp_path / "rows").write_bytes(text.encode())
    rows = read_rows(str(tmp_path / "rows"))
    assert [(row.line, row.prompt[0]["content"]) for row in rows] == [
        (line, row["prompt"]) for line, row in zip(lines, ROWS, strict=True)
    ]


def test_a_written_row_is_one_line_for_every_reader():
    row = {"text": "é\u2028\u2029\x85\x0b\n\ud83d"}
    (line,) = json_line(row).splitlines()
    assert json.loads(line.encode()) == row


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'"text"', "must be a JSON object"),
        (b'{"query": "a"}', "no prompt.*found `query`"),
        (b'{"prompt": 7}', "`prompt` must be text"),
        (b'{"prompt": " "}', "not empty"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "chosen": "b"}', "must come together"),
        (b'{"messages": [{"role": "human", "content": "a"}]}', 'role "human"'),
        (json.dumps({"chosen": [Q, A], "rejected": [SYSTEM, Q, B]}).encode(), "last message alone"),
        (json.dumps({"prompt": [Q, A]}).encode(), "from the user"),
        (json.dumps({"prompt": "other", "completion": [Q, A]}).encode(), "differs from `prompt`"),
        (b'{"query": "a", "chosen": "It is b", "rejected": "It is c"}', "no prompt.*data.columns.prompt"),
        (json.dumps({"prompt": str([Q])}).encode(), "printed as text"),
        (json.dumps({"mask": "User", "conversations": [HUMAN, GPT]}).encode(), "`mask`"),
        (json.dumps({"messages": [Q, A | {"weight": 0.5}]}).encode(), "`weight` is 0.5"),
        pytest.param(json.dumps({"messages": [Q] * 2001}).encode(), "2,000 messages", id="many messages"),
    ],
)
def test_a_bad_row_is_reported_with_its_file_and_line(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line + b'\n{"prompt": "fine"}\n')
    with pytest.raises(UserError, match=rf"rows\.jsonl:3: .*{cause}"):
        read_rows(str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize(("text", "cause"), [("", "no rows"), ('[{"prompt": "a"},', "never closed")])
def test_an_empty_or_truncated_file_is_refused(tmp_path, text, cause):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_rows(str(tmp_path / "rows.json"))


def test_one_rule_for_long_rows(tmp_path, chat, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nemo_rlhf"), "propagate", True)
    pairs = [PAIR, PAIR | {"prompt": "x" * 100}, PAIR]
    rows = read_rows(tiny.write_rows(tmp_path / "rows.jsonl", pairs))
    datasets = Datasets(chat, 64, lambda function, items: function(list(items)))
    assert len(datasets.prompts(rows, 10)) == len(datasets.pairs(rows)) == len(datasets.demonstrations(rows)) == 2
    assert caplog.text.count("1 of the rows exceed") == caplog.text.count("Lines: 2.") == 3
    with pytest.raises(UserError, match="all 3 rows"):
        datasets.prompts(rows, 60)
    with pytest.raises(UserError, match="No room"):
        datasets.prompts(rows, 64)
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .*`chosen_score`"):
        datasets.pairs(rows, need_scores=True)


def test_columns_are_mapped_and_a_system_message_is_added(tmp_path):
    rows = [{"Query": "Q", "gold": "A", "prompt": "unused", "messages": [Q, B]}, {"messages": [SYSTEM, Q]}]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    mapped = read_rows(path, RowSettings(columns={"prompt": "query", "completion": "gold"}, system="T"))
    assert [row.as_dict() for row in mapped] == [
        {"prompt": [SYSTEM | {"content": "T"}, Q], "completion": "A"},
        {"prompt": [SYSTEM, Q]},
    ]
    with pytest.raises(UserError, match="`sistem`, and no row"):
        read_rows(path, RowSettings(columns={"system": "sistem"}))


def test_so_many_bad_rows_may_be_skipped(tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{}, PAIR, {}])
    assert [row.line for row in read_rows(path, RowSettings(max_bad_rows=2))] == [2]
    with pytest.raises(UserError, match=r"rows\.jsonl:3: "):
        read_rows(path, RowSettings(max_bad_rows=1))


def test_at_load_only_rows_that_might_be_too_long_are_tokenised(tmp_path, chat):
    texts = ["short", "hello " * 50, "x" * 300, "x" * 10_000]
    rows = read_rows(tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": one, "completion": "A"} for one in texts]))
    for load in (lambda datasets: datasets.prompts(rows, 2), lambda datasets: datasets.demonstrations(rows)):
        with mock.patch.object(Chat, "prompt_tokens", autospec=True, side_effect=Chat.prompt_tokens) as tokenise:
            assert len(load(Datasets(chat, 200, here))) == 2
        assert [call.args[1][0]["content"] for call in tokenise.call_args_list] == texts[1:3]


@pytest.mark.parametrize("text", ["x" * 150, "日本語" * 20])
def test_a_row_that_just_fits_is_whole_and_one_token_more_is_skipped(tmp_path, chat, text):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [Q, A]}, {"prompt": text, "completion": "A"}])
    rows = read_rows(path)
    prompt, reply = chat.prompt_tokens(rows[1].prompt), chat.reply_tokens(rows[1].prompt, "A")
    exact, short = (Datasets(chat, len(prompt) + len(reply) - less, here) for less in (0, 1))
    assert exact.prompts(rows, len(reply))[1].tokens.tolist() == prompt.tolist()
    assert (len(exact.demonstrations(rows)), len(short.prompts(rows, len(reply)))) == (2, 1)
    (kept,) = short.demonstrations(rows)
    assert (kept.completions[0].tolist(), kept.learned[0].all()) == (reply.tolist(), True)


def test_a_dialogue_has_the_same_ids_as_messages_and_as_nemos_conversations(tmp_path, chat):
    speakers = [HUMAN | {"from": "User"}, GPT | {"from": "Assistant"}] * 2
    rows = [{"messages": [SYSTEM, Q, A, Q, A]}, {"system": "S", "mask": "User", "conversations": speakers}]
    rows.append({"prompt": "[INST] Q [/INST]", "completion": "A"})
    examples = Datasets(chat, 999, here).demonstrations(read_rows(tiny.write_rows(tmp_path / "rows.jsonl", rows)))
    ours, nemos, templated = ([*one.prompt, *one.completions[0]] for one in examples)
    assert ours == nemos
    assert chat.decode(templated[:-1]).removeprefix("<s>").lstrip() == "[INST] Q [/INST]A"


def test_an_eos_is_a_target_after_a_reply_and_an_input_within_a_prompt_though_it_pads(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = read_rows(tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [Q, A, Q, B]}, {"messages": [Q, A]}]))
    examples = Datasets(Chat(tokenizer, [2]), 999, here).demonstrations(rows)
    packed, learned = pack(examples), np.concatenate([one.learned[0] for one in examples])
    assert tokenizer.decode(packed.targets[learned]) == "A<|im_end|>B<|im_end|>A<|im_end|>"
    assert (sum(map(LikelihoodLoss().count, examples)), (packed.tokens == 2).sum()) == (6, 3)


def test_sft_learns_an_answer_and_no_reply_that_is_labelled_bad(tmp_path, chat):
    rows = [
        {"question": "Q", "answer": "7"},
        {"prompt": "Q", "completion": "B", "label": False},
        {"messages": [Q, A, Q]},
    ]
    examples = Datasets(chat, 999, here).demonstrations(read_rows(tiny.write_rows(tmp_path / "rows.jsonl", rows)))
    assert [chat.decode(one.completions[0][:-1]).strip() for one in examples] == ["7", "A"]


def test_a_question_keeps_its_passage_and_indented_templated_text_is_not_templated_again(tmp_path):
    rows = [{"question": "Who?", "Context": "Ann did."}, {"prompt": "\n<|im_start|>user\nHi"}]
    with_passage, templated = read_rows(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert (with_passage.opening, templated.prompt) == ("Who?\n\nAnn did.", rows[1]["prompt"])


def test_a_reply_that_is_printed_messages_is_refused(tmp_path):
    printed = str([{"content": "Yes", "role": "assistant"}])
    with pytest.raises(UserError, match="`chosen` is a list of messages that was printed"):
        read_rows(tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "chosen": printed, "rejected": "No"}]))
