import codecs
import io
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.command import FORERUN, assert_one_line_error, forerun_command
from support.refusals import watch_tokenizer
from support.scripted import scripted_model
from support.terminal import Terminal, seen
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model, user

from forerun._cli import chat as command
from forerun._cli import main
from forerun._cli.chat import markdown
from forerun._formats import atomic

# As the first release writes it. Every later one must open it.
SAVED = """[
  {"role": "system", "content": "Be brief."},
  {"role": "user", "content": "Café?"},
  {"role": "assistant", "content": "Oui.", "reasoning_content": "French."}
]"""


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Pipes lines to a scripted model, which answers "A1", "A2" and so on unless told otherwise."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags, answer=None, call_format=None, **options):
        prompts = []

        def script(prompt):
            prompts.append(prompt)
            return answer or f"A{len(prompts)}"

        model = scripted_model(tmp_path / "model", script, call_format, **options)
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        monkeypatch.setattr(command, "load_model", lambda arguments: model)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        capsys.readouterr()
        done = subprocess.CompletedProcess([], main(["chat", *flags]), *capsys.readouterr())
        done.prompts = [re.findall(r"(?s)>\w+\n(.*?)<\|im_end", prompt) for prompt in prompts]
        return done

    return run


def contents(path):
    return [message["content"] for message in json.loads(path.read_bytes())]


@pytest.mark.parametrize("lines", [["/continue"], ["/set continue_final_message on", "/retry"]])
def test_going_on_with_the_last_answer(chat, tmp_path, lines):
    done = chat(["One", *lines, "Two", "/save chat.json"])
    assert (done.returncode, done.prompts[1]) == (0, ["One"])  # the answer's turn is still open
    assert contents(tmp_path / "chat.json") == ["One", "A1A2", "Two", "A3"]
    assert "no answer to go on with" in chat(lines).stderr


def test_a_constrained_answer_is_not_continued(chat):
    assert "regex would start afresh" in chat(["One", "/continue"], "--regex=A.").stderr


def test_setting_the_effort_and_its_limit(chat, tmp_path):
    lines = ["/set reasoning_effort high", "/set max_reasoning_tokens 3", "One", "/save chat.json"]
    done = chat(lines, "--max-tokens=9", answer="Let me see.", call_format="hermes")
    assert "(3 of reasoning)" in done.stderr
    assert json.loads((tmp_path / "chat.json").read_bytes())[1]["reasoning_content"] == "Let"


def test_a_chat_with_refusals_and_null_results_is_loaded(chat, tmp_path):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    messages = [*user("One"), {"role": "tool", "content": None}, refusal]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    done = chat(["Two", "/save"], "--load", "chat.json")
    assert (done.returncode, done.prompts[0][-2:]) == (0, ["No", "Two"])
    assert json.loads((tmp_path / "chat.json").read_bytes())[:3] == messages


def test_a_real_model_says_what_it_says_through_the_api(smollm2, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}]
    questions = ["My name is Ada.", "What is my name?"]
    for question in questions:
        messages += user(question)
        messages.append(smollm2.generate(messages, seed=5, max_tokens=12).message)
    lines = "\n".join(["/set seed 5", *questions, f"/save {tmp_path}/chat.json"])
    flags = "-m", SMOLLM2, "--system", "Be brief.", "--max-tokens", 12, "--threads", 1
    done = forerun_command("chat", *flags, input=lines.encode())
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{messages[2]['content']}\n{messages[4]['content']}\n"
    assert len(re.findall(r"\d+ tokens, [\d.]+ tokens/s, first in .*seed 5\n", done.stderr)) == 2
    assert json.loads((tmp_path / "chat.json").read_bytes()) == messages


def test_system_retry_and_reset(chat):
    lines = ["/system S", "one", "/retry", "two", "/system T", "/reset", "three", "/unset system"]
    done = chat([*lines, "four", "/exit", "never"])
    assert (done.returncode, done.stdout) == (0, "A1\nA2\nA3\nA4\nA5\n")
    assert done.prompts == [
        ["S", "one"],
        ["S", "one"],
        ["S", "one", "A2", "two"],
        ["T", "three"],
        ["three", "A4", "four"],
    ]


def test_settings_change_the_answer(chat):
    lines = ["/set max-tokens=2", "a", "/unset max_tokens", '/set stop ["\\n", "x"]', "b"]
    done = chat([*lines, "/set stop e", "c", "/set ignore_eos off", "/set"], answer="one\ntwo")
    assert (done.returncode, done.stdout) == (0, "on\none\non\n")
    assert "Cut short by max_tokens" in done.stderr
    assert 'stop = ["e"]\nignore_eos = off' in done.stderr


@pytest.mark.parametrize("line", ["/set stop ===", "/set stop = ===", "/set stop===="])
def test_a_value_may_start_with_an_equals_sign(chat, line):
    assert chat([line, "a"], answer="x == y === z").stdout == "x == y \n"


def test_a_model_with_no_template_is_refused_at_the_start(tmp_path):
    byte_tokenizer(tmp_path, None)
    done = forerun_command("chat", "-m", save_model(tmp_path, random_model()), input=b"a\nb\n")
    assert_one_line_error(done, 1, "no usable chat template", "forerun generate --raw")


def test_a_bad_command_names_its_cause_and_the_chat_goes_on(chat):
    complaints = {
        "/retry": "nothing to retry",
        "/save x.json": "nothing to save",
        "/hlep": "did you mean /help?",
        "/reset all": "takes nothing",
        "/load": "needs a file",
        "/load missing.json": "cannot read",
        "/set temprature 1": "did you mean temperature?",
        "/set top_p 2": "from 0 to 1",
        "/set top_k many": "a whole number",
        "/set ignore_eos maybe": "on or off",
        "/set logit_bias {": "a mapping",
        "/set logprobs 1": "no use for logprobs",
    }
    done = chat([*complaints, "hello"], "--quiet")
    assert (done.returncode, done.stdout) == (1, "A1\n")
    for line, words in zip(done.stderr.splitlines(), complaints.values(), strict=True):
        assert line.startswith("forerun: ") and words in line


def test_a_message_that_failed_can_be_retried(chat):
    done = chat(["one", "/set speculate draft", "two", "/unset speculate", "/retry"])
    assert "draft_model" in done.stderr
    assert done.prompts == [["one"], ["one", "A1", "two"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_piped_lines(chat, encoding):
    text = 'é\r\n\r\n/etc/hosts?\r\n /help\r\n"""\r\na\r\n\r\n/b\r\n"""\r\n'
    done = chat(text.encode(encoding))
    assert done.prompts[-1][::2] == ["é", "/etc/hosts?", "/help", "a\n\n/b"]


@pytest.mark.parametrize(("data", "words"), [(b"caf\xe9\n", "UTF-8"), (b'"""\na', "close it")])
def test_bad_piped_input(chat, data, words):
    assert_one_line_error(chat(data, "--quiet"), 1, words)


@pytest.mark.parametrize(
    "data",
    [
        SAVED.encode(),
        codecs.BOM_UTF8 + SAVED.replace("\n", "\r\n").encode(),
        SAVED.encode("utf-16"),
        f'{{"model": "any", "messages": {SAVED}}}'.encode(),
    ],
    ids=["plain", "bom-crlf", "utf-16", "object"],
)
def test_load_and_save_lose_nothing(chat, tmp_path, data):
    path = tmp_path / "my chat.json"
    path.write_bytes(data)
    path.chmod(0o600)
    (tmp_path / "link.json").symlink_to(path)
    done = chat(['/load "my chat.json"', "more", "/save link.json"])
    assert done.prompts == [["Be brief.", "Café?", "Oui.", "more"]]
    new = [*user("more"), {"role": "assistant", "content": "A1"}]
    assert json.loads(path.read_bytes()) == json.loads(SAVED) + new
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "text",
    [SAVED[:-9], "my notes", '{"a": 1}', '[{"role": "user"}]', "[1]", "[" * 100_000],
    ids=range(6),
)
def test_another_kind_of_file_is_neither_loaded_nor_overwritten(chat, tmp_path, text):
    (tmp_path / "other").write_text(text)
    done = chat(["one", "/load other", "/save other", "/save .", "/save no/folder", "/save good"])
    assert done.stderr.count("forerun: ") == 4
    assert (tmp_path / "other").read_text() == text
    assert contents(tmp_path / "good") == ["one", "A1"]


def test_a_save_that_fails_halfway_leaves_the_old_file(chat, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "chat.json").write_text(SAVED)
    monkeypatch.setattr(atomic, "os", SimpleNamespace(**vars(os) | {"fsync": full_disk}))
    done = chat(["one", "/save"], "--load", "chat.json")
    assert "cannot write chat.json: No space left" in done.stderr
    assert (tmp_path / "chat.json").read_text() == SAVED
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chat.json", "model"]


@pytest.mark.parametrize("limit", [{"context": 256}, {"cache_bytes": 65536}], ids=str)
def test_a_full_context_drops_the_oldest_turns_but_saves_them(chat, tmp_path, limit):
    questions = [f"question {number:02}" for number in range(14)]
    done = chat(["/system S", *questions, "/save chat.json"], answer="ok", **limit)
    assert done.returncode == 0, done.stderr
    everything = ["S", *(text for question in questions for text in (question, "ok"))]
    assert contents(tmp_path / "chat.json") == everything
    system, *sent = done.prompts[-1]
    assert system == "S" and 1 < len(sent) < 20 and sent == everything[-1 - len(sent) : -1]
    dropped = sum(map(int, re.findall(r"dropped the oldest (\d+)", done.stderr)))
    assert dropped == 14 - len(sent[::2])


def test_a_message_too_long_for_the_context_drops_nothing(chat):
    done = chat(["one", "x" * 300, "two"], context=256)
    assert "the context is 256" in done.stderr and "dropped" not in done.stderr
    assert done.prompts[-1] == ["one", "A1", "two"]


def test_reasoning_stays_out_of_standard_output(chat, tmp_path):
    done = chat(["a", "/save c"], answer="<think>Hmm.</think>Yes.", call_format="hermes")
    assert done.stdout == "Yes.\n" and "Hmm.\n" in done.stderr
    assert json.loads((tmp_path / "c").read_bytes())[1]["reasoning_content"] == "Hmm."


@pytest.fixture
def draw(monkeypatch, capsys):
    """Streams to a terminal of 12 lines, drawing after every piece. Returns what it was sent."""
    for name, value in {"TERM": "xterm", "COLUMNS": "40", "LINES": "12"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(markdown, "_FRAME_SECONDS", 0)
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", float("inf"))

    def run(pieces, reasoning="", verbatim=False):
        with markdown.MarkdownScreen().answer(verbatim=verbatim) as show:
            show(reasoning, "")
            for piece in pieces:
                show("", piece)
        return capsys.readouterr().out

    return run


def test_markdown_ends_up_the_same_however_it_arrives(draw):
    code = "".join(f"x = {number}\n\n" for number in range(9)) + "done()"
    text = f"# Title\n\nSome **bold**\nand `code`.\n\n1. one\n\n2. two\n\n```py\n{code}\n```\nEnd."
    expected = f"Title\n\nSome bold\nand code.\n\n 1 one\n 2 two\n\n{code}\n\nEnd."
    assert seen(draw([text]), height=12) == expected
    output = draw(text)
    assert seen(output, height=12) == expected
    assert "\x1b[1mbold\x1b[0m" in output
    assert "Some **bo\r" in output  # it was shown on the way


def test_markdown_hides_nothing(draw):
    text = "<div>\n[red]a</div>\n\n![cat](c.png) [b](b.html)\n\n[1]: d.html\n\n"
    shown = seen(draw([text, f"|h|i|\n|-|-|\n|{'w' * 50}|j|"]))
    assert shown.startswith("<div>\n[red]a</div>\n\n!cat (c.png) b (b.html)\n\n[1]: d.html")
    assert shown.count("w") == 50
    assert seen(draw(['{"a": "*b* \\\\"}'], verbatim=True)) == '{"a": "*b* \\\\"}'


def test_control_characters_do_not_reach_the_terminal(draw):
    attack = "a\x1b]0;title\x07 \x1b[2J \x9b2J \x08 &#27;[2J &#12; [x](\x1b]8;;y)"
    output = draw([attack, f"\n```\n{attack}\n```"], reasoning=attack)
    ours = re.sub(r"\x1b\[([\d;]*m|2K|1A|\?25[hl])|[\r\n]", "", output)
    assert ours.isprintable() and ours.count("title") >= 3


def test_reasoning_is_dim(draw):
    output = draw(["Yes."], reasoning="Let me *see*.")
    assert seen(output) == "Let me *see*.\n\nYes."
    assert "\x1b[2mLet me *see*.\x1b[0m" in output


@pytest.fixture
def terminal(tmp_path):
    started = []

    def start(*flags):
        arguments = [*FORERUN, "chat", "-m", SMOLLM2, "--threads", 1, *flags]
        started.append(Terminal(arguments, {"XDG_STATE_HOME": str(tmp_path)}))
        started[-1].wait_for_prompt()
        return started[-1]

    yield start
    for each in started:
        each.close()


def test_typing_pasting_stopping_and_recalling(terminal, tmp_path, smollm2):
    screen = terminal("--ignore-eos", "--temperature", 0)
    screen.press("oops\x03")
    screen.wait_for_prompt(after="oops")
    screen.press("\x1b[200~Tell a story.\rMake it\x1b[201~ log\x1b[Dn\x05.\x1b\rBegin.\r")
    screen.wait_for(r"Begin\.\n\n\w+ \w+")
    screen.press("\x03")
    screen.wait_for_prompt(after="The answer so far is kept")
    screen.press(f"/save {tmp_path}/chat.json\r")
    screen.wait_for_prompt(after="Saved 2 messages")
    screen.press("\x04")
    screen.process.wait()
    assert screen.process.returncode == 0

    question, answer = contents(tmp_path / "chat.json")
    assert question == "Tell a story.\nMake it long.\nBegin."
    whole = smollm2.generate(user(question), temperature=0, max_tokens=8).text
    assert answer and whole[: len(answer)] == answer[: len(whole)]
    assert (tmp_path / "forerun/chat-history").stat().st_mode & 0o777 == 0o600

    screen = terminal()
    screen.press("\x12story")
    screen.wait_for("Make it long")


def test_huge_turns_are_dropped_or_refused_without_being_tokenized(chat, tmp_path, monkeypatch):
    huge, lengths = "7" * 500_000, watch_tokenizer(monkeypatch)
    saved = [*user(huge), {"role": "assistant", "content": "Old"}]
    (tmp_path / "chat.json").write_text(json.dumps(saved))
    done = chat(["One", huge, "Two"], "--load", "chat.json")
    assert done.prompts == [["One"], ["One", "A1", "Two"]]
    assert "dropped the oldest 1 turn" in done.stderr and "more than" in done.stderr
    assert max(lengths) < 1000
