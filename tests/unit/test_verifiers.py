"""The built-in reward functions, on cases worked out from their definitions."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted import here

from nemo_rlhf.errors import UserError
from nemo_rlhf.records import Completion, Prompt
from nemo_rlhf.rewards import follows_instructions, math_answer, think_format
from nemo_rlhf.rewards.functions import FunctionReward
from nemo_rlhf.rewards.verifiers import symbolic
from nemo_rlhf.rewards.verifiers.instruction_kinds import KINDS
from nemo_rlhf.rewards.verifiers.sentences import count_sentences

PROSE = " That is what she earns on each of the 7 days, from 9 eggs." * 6
OPENED = "User: How many?\nAssistant: <think>\n"
ENGLISH = "The weather is lovely today and we are going for a walk."
GERMAN = "Das Wetter ist heute schön und wir gehen im Wald spazieren."


def math_score(reply, reference, prompt="How many?"):
    [score] = math_answer(prompts=[prompt], completions=[reply], answer=[reference])
    return score


def share(reply, kinds, arguments):
    [score] = follows_instructions(
        prompts=["Write."], completions=[reply], instruction_id_list=[kinds], kwargs=[arguments]
    )
    return score


@pytest.fixture
def no_sympy(monkeypatch):
    for name in ("can_read", "are_equal"):
        monkeypatch.delattr(symbolic, name)


@pytest.mark.parametrize("reference", ["1,000", 1000, 1000.0, "$1,000.", "1000 dollars", "5 * 200 = 1000\n#### 1,000"])
@pytest.mark.parametrize("mark", ["#### {}", r"\boxed{{{}}}", "<answer>{}</answer>"])
def test_every_way_to_write_a_number_is_the_same(no_sympy, reference, mark):
    for number in ("1,000", "1000", "1000.0", "$1,000.", r"\$1{,}000", "**1000**", r"1000 \text{ dollars}"):
        for after in ("", PROSE, "\n" + PROSE):
            assert math_score(f"It takes 3 steps.\n{mark.format(number)}{after}", reference) == 1
        assert math_score(f"It takes 3 steps to get {number}", reference) == 1
    assert math_score("1000", mark.format("1,000")) == 1
    assert math_score(mark.format("1001"), reference) == 0


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        ("She makes $9 * 2 = $18." + " That is all." * 30, 18),
        (r"So \(9 \times 2 = 18\).", 18),
        ("In week 3, 18 eggs were left.", 18),
        ("It takes 120 minutes, or 2 hours.", 2),
        ("The area is 18 cm^2.", 18),
        ("It falls to \u22125.", -5),
        ("He is left with -$5", -5),
        ("#### 0", 0),
        ("#### Answer: 18\nThat lasts 7 days.", 18),
        ("<answer>9 * 2 = 18 dollars</answer>", 18),
        (r"So it is $\frac{1}{2}$.", 0.5),
        ("It takes 2 1/2 hours.", 2.5),
        ("0.333333", "1/3"),
        ("0.3", 0.1 + 0.2),
        ("0.00001", 1e-5),
        (r"\boxed{50\%}", 50),
        ("About 50%.", 0.5),
        ("It costs $1.8 million.", 1_800_000),
        (r"\boxed{x = 18}", 18),
        ("\\boxed{18}\n#### 18.0", 18),
        (r"I will use \boxed{}. <answer>It is \boxed{18} for 9 eggs.</answer>", 18),
        ("<answer>\nShe sells 9 eggs for $18.\n</answer>", 18),
        ("#### Step 1\nAdd 9.\n#### Step 2\nIt is 18.", 18),
        ("#### 1. Eggs\nThere are 9.\n#### 2. Money\nIt is \\boxed{18}.", 18),
        (r"<think>Is it \boxed{17}?</think> It is 18.", 18),
    ],
)
def test_right_numbers(no_sympy, reply, reference):
    assert math_score(reply, reference) == 1


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        *[(reply, 5) for reply in ("15", "#### 55", "0.5", "-5", "5,000", "1/5", r"It is \frac{1}{5}", "5.0000001")],
        ("#### 17\nOr was it 18?", 18),
        ("1.8 million", "1.8 billion"),
        ("0.33", "1/3"),
        ("", 0),
        ("I do not know.", 0),
        ("<think>#### 18</think>I give up.", 18),
        (r"<think>It is \boxed{18}", 18),
        (r"It is \boxed{18}</think>I give up.", 18),
    ],
)
def test_wrong_numbers(no_sympy, reply, reference):
    assert math_score(reply, reference) == 0


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{17} \boxed{18}",
        "<answer>17</answer><answer>18</answer>",
        "#### 17\n#### 18",
        r"\boxed{17} <answer>18</answer>",
        "It is 17, 18 or 19.",
        "It is 17 dollars or maybe 18 dollars.",
        "It is between 17 and 18.",
        "It is 17-18.",
        "17 18 19",
        "17 eggs, 18 eggs, 19 eggs",
        "- 17\n- 18\n- 19",
        "#### 17, 18 or 19",
        "<answer>17, 18 or 19</answer>",
        r"\boxed{17, 18, 19}",
        r"\boxed{17 \text{ or } 18}",
        r"\boxed{18 \text{ or 19}}",
        r"\boxed{x = 17, x = 18}",
    ],
)
def test_a_list_of_guesses_earns_nothing(reply):
    assert [math_score(reply, reference) for reference in (17, 18, 19)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("reply", "reference", "score"),
    [
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"So it is $\boxed{\frac{1}{\sqrt{2}}}$.", 1),
        ("<answer>(x+1)^2</answer>", "x^2 + 2x + 1", 1),
        (r"It is $2\pi$.", r"$2 \pi$", 1),
        (r"\boxed{\{2, 1\}}", "1, 2", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        ("1.414214", r"\sqrt{2}", 1),
        ("It is 2^3.", 8, 1),
        ("It is 2^3.", 3, 0),
        ("9^9^9^9", 9, 0),
        (r"\boxed{2\sqrt{3}}", 2, 0),
        (r"\boxed{x > 18}", 18, 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"\boxed{1/0}", 1, 0),
    ],
)
def test_formulas(reply, reference, score):
    assert math_score(reply, reference) == score


CHECK = "\nThis satisfies all 3 conditions."


@pytest.mark.parametrize(
    "response",
    [
        "Answer: 42",
        "Add 40 and 2.\n**Final Answer:** 42 apples",
        "Add 40 and 2.\n### Final Answer\n\n$$\n42\n$$",
        "Add 40 and 2.\nAnswer: She has $42 left.",
        "Add 40 and 2.\n- ANSWER: $x = 42$.",
        "Answer: 42 apples are in the basket",
        "So the answer is 42, which is even.",
        "The final answer is $42$. It took 3 steps.",
        "The answer is 6 * 7 = 42.",
        "The answer is 3. No, the answer is 42. The answer is correct.",
        "Answer: 42 (from 3 conditions)",
        "Answer: \\boxed{42}",
        "<answer>Answer: 42</answer>",
    ],
)
def test_answer_line_is_a_mark(no_sympy, response):
    assert [math_score(response + CHECK, reference) for reference in (42, 3)] == [1, 0]


@pytest.mark.parametrize(
    "response",
    [
        "Answer: Tom starts with 3 boxes. They hold 42.",
        "Answer: 1 + 2 = 3\nTimes 14, that makes 42.",
        "Answer: boxes = 3\n#### 42",
        "Answer: b = 3\n#### 42",
        "Answer:\n1. Take 3 boxes.\n2. They hold 42.",
        "Question: How many?\nAnswer: 3 boxes hold 14 each, so \\boxed{42}.",
        "If the answer is 3, it is odd. It must be 42.",
        "The answer is not 3. It is 42.",
        "The answer is 3 times 14, so 42.",
        "Here is my answer\n3 boxes\nhold 42.",
    ],
)
def test_word_answer_in_working_is_not_a_mark(no_sympy, response):
    assert [math_score(response, reference) for reference in (42, 3)] == [1, 0]


@pytest.mark.parametrize(
    "response",
    ["Answer: 17\nAnswer: 18", "Answer: 17\n\\boxed{18}", "Answer: 17 or 18", "The answer is 17. Or maybe 18."],
)
def test_conflicting_answer_lines_score_zero(response):
    assert [math_score(response, reference) for reference in (17, 18)] == [0, 0]


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("Half of 36 is 18", 0),
        ("Let me see.\nAnswer: First she has 18", 0),
        ("It is \\boxed{18", 0),
        ("It is \\boxed{18}. To check, take 9", 1),
        ("Answer: 18\nTo check, take 9", 1),
    ],
)
def test_truncated_response_needs_a_mark(response, score):
    assert math_answer(["How many?"], [response], answer=[18], finish_reasons=["length"]) == [score]


def test_function_reward_passes_finish_reasons_to_math_answer():
    prompt = Prompt("How many?", None, {"answer": 18})
    responses = [Completion.given("Half of 36 is 18", is_truncated) for is_truncated in (False, True)]
    scores = FunctionReward("math_answer", [prompt], here)([prompt] * 2, responses, [0, 0])
    assert [score.value for score in scores] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        (r"\frac{1}{2^{71}}", r"\frac{1}{2^{70}}", 0),
        ("1/2^71", "1/2^70", 0),
        (r"\frac{2}{2^{71}}", "2^{-70}", 1),
        (r"\frac{1}{2^{2001}}", r"\frac{1}{2^{2000}}", 0),
        (r"\frac{\pi}{2^{71}}", r"\frac{\pi}{2^{70}}", 0),
        (r"\frac{x}{2^{71}}", r"\frac{x}{2^{70}}", 0),
        (r"(1, 2^{-71}, 3)", r"(1, 2^{-70}, 3)", 0),
        (r"3 \times 10^{-20}", r"2 \times 10^{-20}", 0),
        (r"1.5 \times 10^{-20}", r"2.5 \times 10^{-20}", 0),
        (r"2.5 \times 10^{-20}", r"25 \times 10^{-21}", 1),
        ("0.0000001", "2^{-70}", 0),
        ("1/3001", "1/3000", 0),
        ("0.000001", "1/1400000", 0),
        ("0.033333", "1/30", 1),
        (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}", 1),
        (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", 1),
    ],
)
def test_small_values_are_compared_exactly(answer, reference, score):
    assert math_score(rf"\boxed{{{answer}}}", reference) == score


@pytest.mark.parametrize("reference", ["{}", "({})", r"\text{{({})}}", "#### {}", "{}. Some text"])
@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{C: the mitochondria}",
        r"\boxed{\textbf{(C)}\ 12}",
        r"\boxed{\text{C. 12 apples}}",
        r"\boxed{c}",
        "Answer: C) Paris" + CHECK,
        "The answer is (C), because A is too small.",
        "<answer>Option C</answer>",
        "C. Paris",
    ],
)
def test_option_letter_is_compared(no_sympy, response, reference):
    assert [math_score(response, reference.format(letter)) for letter in "CAE"] == [1, 0, 0]


@pytest.mark.parametrize("answer", ["A or C", "(C) or (A)", "C: 3, A: 4", "C, A", "C - 1", "Cats"])
def test_several_options_and_formulas_are_not_an_option(answer):
    assert [math_score(rf"\boxed{{{answer}}}", letter) for letter in "CA"] == [0, 0]


def test_labelled_option_matches_its_value():
    assert [math_score(r"\boxed{\textbf{(C) } 12}", reference) for reference in (12, 13)] == [1, 0]


@pytest.mark.parametrize("reference", ["64 and 729", "64, 729", r"\boxed{64 \text{ or } 729}", r"\{64, 729\}"])
@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"\boxed{729, 64}", 1),
        (r"\boxed{64,729}", 1),
        (r"\boxed{64} and \boxed{3^6}", 1),
        ("Answer: $x = 64$ or $x = 729$" + CHECK, 1),
        ("The numbers are 64 and 729.", 1),
        (r"\boxed{729}", 0),
        (r"\boxed{64729}", 0),
        (r"\boxed{1, 64, 729}", 0),
    ],
)
def test_set_needs_every_element_and_no_other(response, reference, score):
    assert math_score(response, reference) == score


def test_plus_minus_matches_a_set():
    assert [math_score(r"\boxed{\pm 2}", reference) for reference in ("2 and -2", "2 and 3")] == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [None, "", "####", "N/A", "see page 18", float("nan"), float("inf"), True, [18], "+*", r"\boxed{1} \boxed{2}"],
)
def test_an_unreadable_reference_gives_no_score(reference):
    assert math_score("#### 18", reference) is None


def test_a_reply_that_never_leaves_the_prompts_think_block_has_no_answer():
    assert [math_score(reply, 18, OPENED) for reply in ("It is 18", "Hm.</think>It is 18")] == [0, 1]


def test_a_tower_of_powers_does_not_hang_even_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_score, r"\boxed{9^{9^{9^9}}}", 18).result(timeout=50) == 0
    assert math_score(r"\boxed{3^2 + 9}", 18) == 1


def test_the_checker_is_restarted_if_it_dies():
    assert math_score(r"\boxed{2^4}", 16) == 1
    symbolic._CLIENT._child._process.kill()
    assert math_score(r"\boxed{2^5}", 32) == 1


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "9^",
        "1,",
        " ",
        "\n",
        r"\boxed{",
        "<answer>",
        "#### ",
        "$",
        r"\(",
        "[",
        "<<",
        "*",
        "answer is ",
        "Answer: 9\n",
    ],
)
def test_a_reply_that_repeats_itself_is_scored_quickly(piece):
    reply, start = f"So {piece * 10_000}.", time.process_time()
    assert math_score(reply, 18) == 0
    share(reply, [kind for kind, *_ in CASES[3:]], [arguments for _, arguments, *_ in CASES[3:]])
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("prompt", "reply", "score"),
    [
        ("Hi", "<think>Hm.</think>18", 1),
        ("Hi", "\n<think>\nHm.\n</think>\n\n18\n", 1),
        ("Hi", "<think> </think>18", 0),
        ("Hi", "<think>Hm.</think>\n", 0),
        ("Hi", "<think>Hm. 18", 0),
        ("Hi", "Well <think>Hm.</think>18", 0),
        ("Hi", "<think>Hm.</think><think>Hm.</think>18", 0),
        ("Hi", "</think>Hm.<think>18", 0),
        ("Use <think> tags.", "Hm.</think>18", 0),
        (OPENED, "Hm.</think>18", 1),
        (OPENED, "</think>18", 0),
        (OPENED, "<think>Hm.</think>18", 0),
        ([{"role": "assistant", "content": "<think>"}], "Hm.</think>18", 1),
        ([{"role": "user", "content": "Begin with <think>"}], "<think>Hm.</think>18", 1),
    ],
)
def test_think_format(prompt, reply, score):
    assert think_format([prompt], [reply]) == [score]


# A kind, its arguments, a reply that follows it and one that does not. The first three use the language detector.
CASES = [
    ("language:response_language", {"language": "de"}, GERMAN, ENGLISH),
    ("change_case:english_capital", {}, ENGLISH.upper(), GERMAN.upper()),
    ("change_case:english_lowercase", {}, ENGLISH.lower(), ENGLISH),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "less than", "capital_frequency": 3},
        "A WELL-KNOWN Fact 42",
        "A WELL KNOWN Fact",
    ),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Name a cat."}, "name a cat. Tom", "Sure! Name a cat. Tom"),
    ("combination:two_responses", {}, "Tom\n******\nFelix", "Tom\n******\nTom"),
    ("combination:two_responses", {}, "Tom******Felix******", "Tom****** ******Felix"),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[name] of [town]", "[name] of [to\nwn]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "Bye.\np. s. Write!", "Bye.\nPASS it on"),
    ("detectable_content:postscript", {"postscript_marker": "P.P.S"}, "Bye.\nP.P.S. Write!", "Bye.\nP.S. Write!"),
    ("detectable_format:constrained_response", {}, "Hm. My answer is maybe.", "My answer is perhaps."),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1\nSail.\nDay 2\nRest.",
        "Day 1\nSail.\nday 2\nRest. Day two",
    ),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "**Pets**\n* cat\n  - dog", "* cat\n* dog\n* eel"),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "*a* and **b**", "**a** and * *"),
    ("detectable_format:title", {}, "<<Rain>>\nIt fell.", "<< >>\nIt fell."),
    ("keywords:existence", {"keywords": ["cat", "a.b"]}, "Cats like A.B", "Cats like axb"),
    ("keywords:forbidden_words", {"forbidden_words": ["cat", "C++"]}, "Cats like C", "I like c++ a lot"),
    ("keywords:frequency", {"keyword": "war", "relation": "at least", "frequency": 2}, "War, wars", "War, peace"),
    ("keywords:letter_frequency", {"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a b"),
    ("keywords:letter_frequency", {"letter": "e", "let_relation": "less than", "let_frequency": 2}, "Elk", "Eel"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        'Oak.\n\n\n\n"Elm," she said.',
        "Elm.\n\nElms grow.",
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "One\n***\nTwo\n***", "One\n***\n***\nTwo"),
    ("length_constraints:number_sentences", {"relation": "less than", "num_sentences": 2}, "Dr. Li ran.", "Go! Now"),
    ("length_constraints:number_words", {"relation": "at least", "num_words": 3}, "It's late", "Too - late"),
    ("punctuation:no_comma", {}, "Yes; no", "Yes, no"),
    ("startend:end_checker", {"end_phrase": "Any questions?"}, '"Done. any questions?"\n', "Any questions? Bye"),
    ("startend:quotation", {}, ' "Hello" ', '"'),
]


@pytest.mark.parametrize(("kind", "arguments", "good", "bad"), CASES, ids=[case[0] for case in CASES])
def test_each_kind_of_instruction(kind, arguments, good, bad):
    from_the_hub = {name: None for case in CASES for name in case[1]}
    from_the_hub |= {name: float(value) if isinstance(value, int) else value for name, value in arguments.items()}
    for given in (arguments, from_the_hub):
        assert [share(reply, [kind], [given]) for reply in (good, bad, " ")] == [1, 0, 0]


def test_the_cases_cover_all_25_kinds():
    assert {case[0] for case in CASES} == set(KINDS) and len(KINDS) == 25


def test_a_reply_without_letters_is_in_no_language():
    assert share("123 !!!", ["language:response_language"], [{"language": "en"}]) == 0


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('He said "Stop." She ran! Why? nobody knows', 4),
        ("Mr. J. Smith paid $3.50 at 5 p.m. on example.com.", 1),
        ("So did I. We live in the U.S. It is big.", 3),
        ("Well... maybe.", 1),
        ("1. buy milk.\n2. go home.", 2),
        ("Go. . . !", 1),
    ],
)
def test_counting_sentences(text, count):
    assert count_sentences(text) == count


def test_the_score_is_the_share_followed_outside_the_think_block():
    kinds = ["punctuation:no_comma", "startend:quotation", "detectable_format:title", "detectable_format:json_format"]
    assert share('<think>Well, then.</think>\n"Hello"', kinds, [{}, None, {}, {}]) == 0.75
    assert share("Hello", [], []) is share("Hello", None, None) is None


@pytest.mark.parametrize(
    ("kinds", "arguments", "message"),
    [
        (["punctuation:no_dash"], [{}], "'punctuation:no_dash' .* not one of IFEval's kinds"),
        ("punctuation:no_comma", [{}], "must be a list"),
        (["punctuation:no_comma"], [{}, {}], "one entry for each"),
        (["punctuation:no_comma"], ["none"], "must map names to values"),
        (["startend:end_checker"], [{"end_phrase": None}], "startend:end_checker needs end_phrase"),
        (["keywords:existence"], [{"keywords": "cat"}], "must be a list of one or more texts"),
        (["language:response_language"], [{"language": "German"}], "ISO 639-1"),
        (["length_constraints:number_paragraphs"], [{"num_paragraphs": 2.5}], "whole number"),
        (["length_constraints:number_words"], [{"num_words": 2, "relation": "at most"}], "'less than' or 'at least'"),
    ],
)
def test_a_bad_row_is_named_whatever_the_reply(kinds, arguments, message):
    with pytest.raises(UserError, match=message):
        share("", kinds, arguments)


@pytest.mark.parametrize(
    ("reward", "without_columns"),
    [(math_answer, [None, None]), (think_format, [1, 0]), (follows_instructions, [None, None])],
)
def test_messages_and_other_columns(reward, without_columns):
    texts = {
        "prompts": [[{"role": "user", "content": "How many?"}]] * 2,
        "completions": [[{"role": "assistant", "content": reply}] for reply in ("<think>Hm.</think>18", "Oh, 17")],
    }
    columns = {"answer": ["18"] * 2, "instruction_id_list": [["punctuation:no_comma"]] * 2, "kwargs": [[{}]] * 2}
    assert reward(**texts, **columns, source=["a", "b"]) == [1, 0]
    assert reward(**texts) == without_columns


def test_the_import_is_light():
    heavy = {"torch", "numpy", "sympy", "math_verify", "py3langid"}
    script = f"import sys, nemo_rlhf.rewards; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
