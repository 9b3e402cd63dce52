import os
import pty
import select
import subprocess
import sys

import pytest

from support.commands import dlakit
from support.tools import path_with_commands, require_program

PATIENCE = 120


def type_into(shell, keys, folder, environment):
    """Types at the prompt of an interactive shell, and waits for it to leave."""
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    child = subprocess.Popen(["setsid", "--ctty", shell, "-i"], cwd=folder, env=environment, **streams)
    os.close(terminal)
    screen, typed = b"", False
    try:
        while select.select([keyboard], [], [], PATIENCE)[0]:
            screen += os.read(keyboard, 4096)
            if b"ready>" in screen and not typed:
                typed = os.write(keyboard, keys.encode())
    except OSError:
        pass  # The shell has closed its terminal.
    finally:
        child.kill()
        child.wait()
        os.close(keyboard)
    return screen.decode(errors="replace")


@pytest.mark.parametrize(
    ("shell", "start_file", "prompt"),
    [
        ("bash", ".bashrc", "PS1='ready> '"),
        ("zsh", ".zshrc", "PS1='ready> '"),
        ("fish", ".config/fish/config.fish", "function fish_prompt; echo 'ready> '; end"),
    ],
)
def test_tab_completes_a_command_a_flag_a_value_and_a_file(tmp_path, shell, start_file, prompt):
    require_program(shell)
    (tmp_path / start_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / start_file).write_text(prompt + "\n")
    # With this folder there, fish does not set about reading every manual page.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    (tmp_path / "my-model.onnx").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "ZDOTDIR"))}
    environment |= {"HOME": str(tmp_path), "PATH": path_with_commands(tmp_path / "bin"), "TERM": "xterm"}
    subprocess.run([shell, "-c", "dlakit --install-completion; exit"], env=environment, check=True, capture_output=True)

    # Ctrl-A and Ctrl-E go to the ends of the line, so that it is echoed instead of run.
    screen = type_into(shell, "dlakit che\t--targ\txav\tmy-m\t\x01echo \x05 > line; exit\r", tmp_path, environment)
    assert (tmp_path / "line").read_text() == "dlakit check --target xavier my-model.onnx\n", screen


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("comp", ["compile", "compare", "compress"]),
        ("compile --precision ", ["int8", "fp16"]),
        ("--debug run --resize s", ["stretch"]),
        ("compile --target nv_small_", ["nv_small_256", "nv_small_256_full"]),
        ("compile --target x", []),
        ("run --mean ", []),
    ],
)
def test_what_is_offered(monkeypatch, line, offered):
    words = ["dlakit", *line.split(" ")]
    monkeypatch.setenv("_DLAKIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "\n".join(words))
    monkeypatch.setenv("COMP_CWORD", str(len(words) - 1))
    assert dlakit().text.split() == offered


def test_the_version_needs_no_heavy_import():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import dlakit.cli.main as m; m.main()"
    loaded = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True, check=True)
    assert "typer" in loaded.stdout.split()
    assert {"numpy", "onnx", "rich"}.isdisjoint(loaded.stdout.split())
