"""The commands that do not train, on a tiny model."""

import json
import shutil

import pytest
import tiny
from ranks import on_ranks
from runs import use
from scripted import Answering, model_of

from nemo_rlhf.cli.config import load_config
from nemo_rlhf.cli.tool_schemas import TOOLS
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.errors import UserError
from nemo_rlhf.evaluation.answer_files import FORMATS, as_arena_hard, is_benchmark_file, read_answers
from nemo_rlhf.evaluation.dialogues import Answered, Turn, answer
from nemo_rlhf.evaluation.reasoning import align_responses
from nemo_rlhf.records import Completion, Prompt, Sampling, as_tokens

FUNCTIONS = """
def length(completions, **_):
    return [len(text) for text in completions]

def is_even(completions, **_):
    return [len(text) % 2 == 0 for text in completions]
"""


def read_json(path):
    return json.loads(path.read_bytes())


def test_a_later_turn_follows_the_samples_own_reply(chat):
    numbers = iter(range(9))
    sampler = Answering(chat, lambda _: f"reply {next(numbers)}")
    turns = [[{"role": "user", "content": text}] for text in ("One", "Alone")]
    prompts = [
        Prompt(one, chat.prompt_tokens, later_turns=later) for one, later in zip(turns, (["Two"], []), strict=True)
    ]
    long, short = answer(model_of(sampler), prompts, lambda _: Sampling(), samples=2, seed=0, chunk=8)
    assert [message["content"] for message in long.dialogues[1][1].conversation] == ["One", "reply 1", "Two"]
    assert sampler.asked[-1] == chat.decode(chat.prompt_tokens(long.dialogues[1][1].conversation))
    assert [[turn.reply.text for turn in one] for one in short.dialogues] == [["reply 2"], ["reply 3"]]


def write_answers(world, files, folder):
    common = f"model.path={files}/model generation.max_new_tokens=8"
    use(world, "generate", f"{common} data.path={folder}/turns.jsonl output={folder}/replies.jsonl")
    mt_bench = "format=mt_bench generation.num_responses=2"
    use(world, "generate", f"{common} data.path={folder}/turns.jsonl output={folder}/mt.jsonl {mt_bench}")
    use(world, "generate", f"{common} data.path={folder}/hard.jsonl output={folder}/tiny.jsonl format=arena_hard")
    alpaca = "format=alpaca_eval name=mine"
    use(world, "generate", f"{common} data.path={folder}/alpaca.jsonl output={folder}/outputs.json {alpaca}")
    with pytest.raises(UserError, match=r"alpaca\.jsonl:1: format=arena_hard needs the benchmark's `uid`"):
        use(world, "generate", f"{common} data.path={folder}/alpaca.jsonl output={folder}/no.jsonl format=arena_hard")


def test_answers_are_written_as_each_harness_reads_them_and_are_read_back(files, tmp_path):
    turns = [
        {"question_id": n, "category": kind, "turns": [f"Q{n}", "And?"]} for n, kind in enumerate(["writing", "math"])
    ]
    tiny.write_rows(tmp_path / "turns.jsonl", turns)
    tiny.write_rows(tmp_path / "hard.jsonl", [{"uid": "u0", "category": "hard_prompt", "prompt": "Q0"}])
    tiny.write_rows(
        tmp_path / "alpaca.jsonl", [{"instruction": "Q0", "output": "Old", "generator": "x", "dataset": "d"}]
    )
    on_ranks(2, write_answers, files, tmp_path)

    replies = tiny.read_rows(tmp_path / "replies.jsonl")
    assert [(row["question_id"], row["turn"], len(row["prompt"])) for row in replies] == [
        (0, 1, 1),
        (0, 2, 3),
        (1, 1, 1),
        (1, 2, 3),
    ]
    text = replies[0]["completion"]
    assert read_json(tmp_path / "outputs.json") == [
        {"instruction": "Q0", "output": text.strip(), "generator": "mine", "dataset": "d"}
    ]

    (hard,) = tiny.read_rows(tmp_path / "tiny.jsonl")
    assert list(hard) == ["uid", "ans_id", "model", "messages", "tstamp", "metadata"] and hard["model"] == "tiny"
    assert hard["messages"] == [{"role": "user", "content": "Q0"}, {"role": "assistant", "content": {"answer": text}}]

    writing, math = tiny.read_rows(tmp_path / "mt.jsonl")
    assert list(math) == ["question_id", "answer_id", "model_id", "choices", "tstamp"]
    assert writing["choices"][0] == {"index": 0, "turns": [row["completion"].strip() for row in replies[:2]]}
    assert writing["choices"][0]["turns"] != writing["choices"][1]["turns"]
    assert math["choices"][0]["turns"] == math["choices"][1]["turns"]  # the benchmark has it answered greedily

    questions = read_rows(str(tmp_path / "turns.jsonl"))
    for name in ("replies.jsonl", "outputs.json", "tiny.jsonl", "mt.jsonl"):
        assert read_answers(str(tmp_path / name), questions[:1])[0].text.strip() == text.strip()
    with pytest.raises(UserError, match=r"no answer to 1 of the 2 prompts, first to .*turns\.jsonl:2"):
        read_answers(str(tmp_path / "outputs.json"), questions)


def test_a_system_message_counts_only_where_it_tells_questions_apart(tmp_path):
    rows = [{"system": system, "prompt": "Q", "completion": system} for system in ("kind", "curt")]
    answers = tiny.write_rows(tmp_path / "answers.jsonl", rows)
    assert [one.text for one in read_answers(answers, read_rows(answers))] == ["kind", "curt"]
    bare = read_rows(tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": "Q"}]))
    assert [one.text for one in read_answers(answers, bare)] == ["kind"]
    with pytest.raises(UserError, match="no answer to 1 of the 2"):
        read_answers(tiny.write_rows(tmp_path / "one.jsonl", rows[:1]), read_rows(answers))


def test_template_arguments_tell_questions_apart(tmp_path):
    rows = [{"prompt": "Q", "chat_template_kwargs": {"mode": mode}, "completion": mode} for mode in ("fast", "slow")]
    path = tiny.write_rows(tmp_path / "answers.jsonl", rows)
    questions = read_rows(path)
    assert [response.text for response in read_answers(path, questions)] == ["fast", "slow"]
    bare_path = tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": "Q", "completion": "A"}])
    assert [response.text for response in read_answers(bare_path, questions[:1])] == ["A"]
    with pytest.raises(UserError, match="no answer to 2 of the 2"):
        read_answers(bare_path, questions)


def test_arena_hards_style_is_counted_outside_code():
    reply = Completion(as_tokens([7, 7, 2]), "## A\n1. **b** and __c__\n- d\n* e\n```\n# f\n- **g**\n```", "stop")
    (row,) = as_arena_hard(Answered(0, Prompt([], None, {"uid": 1}), [[Turn([], reply)]]), "name")
    assert row["metadata"] == {
        "token_len": 2,
        "header_count": {"h1": 0, "h2": 1, "h3": 0, "h4": 0, "h5": 0, "h6": 0},
        "list_count": {"ordered": 1, "unordered": 2},
        "bold_count": {"**": 1, "__": 1},
    }


def evaluate(world, files, folder):
    model, short = f"model.path={files}/model", "generation.max_new_tokens=8"
    prompts = f"data.path={folder}/prompts.jsonl {short}"
    rewards = f"rewards=[{folder}/f.py:is_even,{folder}/f.py:length] generation.num_responses=2"
    use(world, "evaluate reward", f"{model} {prompts} {rewards} output={folder}/reward.json")
    judge = f"judge.template={files}/judge.jinja judge.max_new_tokens=0"
    use(world, "evaluate judge", f"{model} data.path={files}/pairs.jsonl {judge} output={folder}/judge.json")
    twins = f"arena.players=[{files}/model,{files}/model] judge.template={folder}/short.jinja judge.max_new_tokens=0"
    for seed in range(3):
        use(world, "evaluate arena", f"{model} {prompts} {twins} trainer.seed={seed} output={folder}/twins{seed}.json")
    players = f"arena.players=[{files}/model,{folder}/long.jsonl] arena.reward={folder}/f.py:length"
    use(world, "evaluate arena", f"{prompts} {players} output={folder}/file.json")


def test_the_arenas_reward_reads_the_tag_that_a_players_template_opened(world, files, tmp_path):
    (tmp_path / "f.py").write_text("def tags(completions, **_): return [one.count('<think>') for one in completions]")
    model = shutil.copytree(files / "model", tmp_path / "model")
    (model / "chat_template.jinja").write_text(tiny.CHATML.replace("ant\n", "ant\n<think>\n"))
    tiny.write_rows(rows := tmp_path / "rows.jsonl", [{"prompt": f"Q{n}", "completion": "A"} for n in range(3)])
    settings = f"arena.players=[{model},{rows}] arena.reward={tmp_path}/f.py:tags generation.max_new_tokens=2"
    settings += f" data.path={rows} output={tmp_path}/arena.json"
    use(world, "evaluate arena", settings)
    assert read_json(tmp_path / "arena.json")["matches"][0]["win_rate"] == 1


def test_model_ties_with_its_own_answer_files(world, files, tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    model = shutil.copytree(files / "model", tmp_path / "model")
    (model / "chat_template.jinja").write_text(tiny.CHATML.replace("ant\n", "ant\n<think>\n"))
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Q{index}"} for index in range(3)])
    common = f"data.path={prompts} generation.max_new_tokens=4 generation.temperature=0"
    use(world, "generate", f"model.path={model} {common} output={tmp_path}/own.jsonl")
    rows = tiny.read_rows(tmp_path / "own.jsonl")
    assert [row.pop("assistant_prefix") for row in rows] == ["<think>\n"] * 3
    tiny.write_rows(tmp_path / "without_prefix.jsonl", rows)
    players = f"arena.players=[{model},{tmp_path}/own.jsonl,{tmp_path}/without_prefix.jsonl]"
    use(world, "evaluate arena", f"{players} arena.reward={tmp_path}/f.py:length {common} output={tmp_path}/arena.json")
    result = read_json(tmp_path / "arena.json")
    assert [match["win_rate"] for match in result["matches"]] == [0.5] * 3
    assert result["sampling"]["temperature"] == 0


def answer_with(chat, text, assistant_prefix):
    conversation = [{"role": "user", "content": "Q"}]
    prompt = Prompt(conversation, chat.prompt_tokens, {"uid": "u", "question_id": 1}, prefill=assistant_prefix)
    (answered,) = answer(model_of(Answering(chat, lambda _: text)), [prompt], lambda _: Sampling(), 1, 0, 1)
    return answered


@pytest.mark.parametrize(("assistant_prefix", "opening_tag"), [("<think>\n", ""), ("", "<think>\n")])
def test_benchmark_files_separate_reasoning(chat, assistant_prefix, opening_tag):
    answered = answer_with(chat, opening_tag + "# Plan\n**Add**.\n</think>\n\nIt is **4**.", assistant_prefix)
    rows = {name: next(write_rows(answered, "name")) for name, write_rows in FORMATS.items()}
    assert rows["arena_hard"]["messages"][-1]["content"] == {"thought": "# Plan\n**Add**.", "answer": "It is **4**."}
    assert rows["arena_hard"]["metadata"] == next(as_arena_hard(answer_with(chat, "It is **4**.", ""), ""))["metadata"]
    assert rows["alpaca_eval"]["output"] == rows["mt_bench"]["choices"][0]["turns"][0] == "It is **4**."
    assert rows["replies"]["completion"] == answered.dialogues[0][0].reply.text
    (unfinished,) = as_arena_hard(answer_with(chat, opening_tag + "Hm", assistant_prefix), "name")
    assert unfinished["messages"][-1]["content"] == {"thought": "Hm", "answer": opening_tag + "Hm"}


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("text", ["Hm.\n</think>\n\nIt is 4. ", "Hm, so ", "Hm.</think>"])
def test_every_format_aligns_with_the_models_response(chat, tmp_path, file_format, text):
    path = tiny.write_rows(
        tmp_path / "answers.jsonl", list(FORMATS[file_format](answer_with(chat, text, "<think>\n"), ""))
    )
    questions = read_rows(tiny.write_rows(tmp_path / "questions.jsonl", [{"prompt": "Q", "question_id": 1}]))
    responses = [Completion.given("<think>\n" + text), *read_answers(path, questions)]
    from_model, from_file = align_responses(responses, keeps_reasoning=not is_benchmark_file(path))
    assert from_model.text == from_file.text
    assert is_benchmark_file(path) == (file_format != "replies")


def test_evaluate_reward_reports_weighted_sum_and_unweighted_parts(world, files, tmp_path, capsys):
    source = "def first(x, **_): return x\ndef second(x, **_): return [10] * len(x)"
    (tmp_path / "f.py").write_text(source)
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Q{x}", "x": x} for x in (1, 2, 6)])
    settings = f"model.path={files}/model data.path={prompts} generation.max_new_tokens=2 generation.top_k=5"
    rewards = f"rewards=[2*{tmp_path}/f.py:first,0.5*{tmp_path}/f.py:second]"
    use(world, "evaluate reward", f"{settings} {rewards} output={tmp_path}/reward.json")
    result = read_json(tmp_path / "reward.json")
    assert (result["reward"], result["rewards"]["first"], result["rewards"]["second"]) == (2 * 3 + 0.5 * 10, 3, 10)
    assert result["sampling"]["top_k"] == 5
    assert "max_new_tokens=2, temperature=0.7, top_p=0.9, top_k=5" in capsys.readouterr().out


def test_evaluations_write_their_figures(files, tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    (tmp_path / "short.jinja").write_text("{{ first }} or {{ second }}?")
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(60)])
    tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": f"Q{n}", "completion": "x" * 99} for n in range(60)])
    on_ranks(2, evaluate, files, tmp_path)

    reward = read_json(tmp_path / "reward.json")
    evens = [len(reply["completion"]) % 2 == 0 for reply in reward["replies"]]
    assert len(evens) == 120 and reward["rewards"]["is_even"] == pytest.approx(sum(evens) / 120)
    character_count = sum(len(reply["completion"]) for reply in reward["replies"])
    assert reward["reward"] == pytest.approx((sum(evens) + character_count) / 120)
    assert reward["reward_interval"][0] < reward["reward"] < reward["reward_interval"][1]

    judge = read_json(tmp_path / "judge.json")
    assert judge["accuracy"] == pytest.approx(sum(chosen > rejected for chosen, rejected in judge["scores"]) / 7)
    assert judge["length_baseline"] == pytest.approx(1.5 / 7)  # "It is 1." against "No idea" with 0 to 6 marks

    # A model against itself. One 95% interval in twenty misses, so one of three may.
    intervals = [read_json(tmp_path / f"twins{seed}.json")["matches"][0]["win_rate_interval"] for seed in range(3)]
    assert sum(low < 0.5 < high for low, high in intervals) >= 2
    assert [player["win_rate"] for player in read_json(tmp_path / "file.json")["players"]] == [0, 1]


def make_data(world, files, folder):
    model = f"model.path={files}/model"
    judge = f"judge.template={files}/judge.jinja judge.parser=([0-5]) judge.max_new_tokens=20 judge.num_judgments=6"
    outputs = f"output={folder}/eft.jsonl held_out.output={folder}/held_out.jsonl"
    use(world, "make-eft", f"{model} data.path={files}/pairs.jsonl {judge} {outputs}")
    writer = "writer.count=5 writer.min_words=1 writer.max_new_tokens=40 writer.stop=[a,b,c,d]"
    use(world, "make-prompts", f"{model} data.path={files}/prompts.jsonl {writer} output={folder}/new.jsonl")
    with pytest.raises(UserError, match="exists"):
        use(world, "make-prompts", f"{model} data.path={files}/prompts.jsonl output={folder}/new.jsonl")


def test_made_data_can_be_trained_on(files, tmp_path):
    on_ranks(2, make_data, files, tmp_path)
    held_out, examples = (read_rows(str(tmp_path / name)) for name in ("held_out.jsonl", "eft.jsonl"))
    assert len(held_out) == 2 and not any(row.opening in example.opening for row in held_out for example in examples)
    scores = {tuple(row.opening.splitlines()[1:]): row.columns["score"] for row in examples}
    ranked = [(scores[q, a], scores[q, b]) for q, a in scores for p, b in scores if p == q and a < b]
    assert ranked and all(chosen > rejected for chosen, rejected in ranked)  # "It is" sorts before "No idea"
    assert all(row.replies["completion"].rstrip("*_`]).")[-1] == f"{row.columns['score']:g}" for row in examples)
    assert len({row.opening for row in read_rows(str(tmp_path / "new.jsonl"))}) == 5


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("generate", "output=a.jsonl format=alpaca_eval", r"\.json file"),
        ("generate", "output=a.jsonl format=arena_hard generation.num_responses=2", "one answer"),
        ("generate", "output=a.jsonl format=mt_bench generation.temperature=1", "category_temperatures=false"),
        ("evaluate arena", "arena.players=[a]", "at least 2"),
        ("evaluate arena", "arena.players=[a,b] arena.reward=f.py:f", "one judge"),
        ("evaluate reward", "", "rewards is required"),
        ("make-eft", "output=a judge.score=expected", "sampled"),
        ("make-prompts", "", "output is required"),
    ],
)
def test_bad_settings_are_refused_by_name(command, settings, cause):
    with pytest.raises(UserError, match=cause):
        load_config(TOOLS[command], ["model.path=m", "data.path=d", *settings.split()])
