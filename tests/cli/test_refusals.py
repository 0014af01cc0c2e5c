"""`forerun generate` with a prompt that cannot fit."""

from support.refusals import watch_tokenizer

from forerun._cli import generate, main


def test_a_huge_file_is_not_tokenized_nor_read_whole(tiny_folder, tmp_path, monkeypatch, capfd):
    (path := tmp_path / "prompt.txt").write_text("7" * 500_000)
    command = ["generate", "--prompt-file", str(path), "-m", str(tiny_folder)]
    lengths = watch_tokenizer(monkeypatch)
    assert main(command) and "more than 600 tokens" in capfd.readouterr().err
    assert sum(lengths) < 100
    monkeypatch.setattr(generate, "_PROMPT_BYTES", 499_999)
    assert main(command) == 1 and "has over 499,999 bytes" in capfd.readouterr().err
