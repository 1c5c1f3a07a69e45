"""Runs chat_template_driver."""

import json
import subprocess
from datetime import datetime

from harness.locations import program

NOW = datetime(2025, 3, 7, 9, 5, 1, 250000)
HELLO = [{"role": "user", "content": "Hello"}]
DEFAULTS = {
    "folder": "/no/such/folder",
    "flag": "",
    "now": int(NOW.timestamp() * 1_000_000),
    "messages": HELLO,
    "tools": None,
    "add_generation_prompt": False,
    "variables": None,
}


def render_all(requests):
    lines = "".join(json.dumps(DEFAULTS | request, default=str) + "\n" for request in requests)
    driver = program("chat_template_driver")
    output = subprocess.run([driver], input=lines.encode(), stdout=subprocess.PIPE, check=True)
    answers = [json.loads(line) for line in output.stdout.splitlines()]
    assert len(answers) == len(requests)
    return answers


def render(**request):
    return render_all([request])[0]
