"""The command, and what needs an interpreter of its own."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from anekit._hooks import launcher


def run(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **settings)


def test_the_command_gives_its_output_and_status(mil):
    done = run(sys.executable, "-m", "anekit", "check", mil(shape=(1, 70000)), "--as-is", "--json")
    assert (done.returncode, json.loads(done.stdout)["reports"][0]["verdict"]) == (1, "blocked")
    done = run(sys.executable, "-m", "anekit", "run", "absent.mil", "--json")
    assert done.returncode == 2 and "absent.mil" in json.loads(done.stdout)["error"]["message"]


def test_the_self_tests_child_is_this_package_wherever_it_starts(tmp_path):
    (tmp_path / "anekit.py").write_text("raise SystemExit(9)")
    done = run(*launcher(), "self-test", "no-such-route", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    assert done.returncode == 2 and "no-such-route" in done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import anekit; anekit.LanguageModel('some/model')"],
        ["-m", "anekit", "generate", "some/model", "--prompt", "Hello"],
    ],
)
def test_ctrl_c_ends_a_download_that_hangs(arguments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        child = subprocess.Popen(
            [sys.executable, *arguments],
            env=kept
            | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""},
            # A shell starts background jobs with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )
        try:
            with silent_hub.accept()[0]:
                child.send_signal(signal.SIGINT)
                assert child.wait(20) == -signal.SIGINT
        finally:
            child.kill()
