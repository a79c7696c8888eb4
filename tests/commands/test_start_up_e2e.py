"""Help and usage errors must not wait for the heavy imports."""

import json
import subprocess
import sys

# One fresh interpreter asks for them all, since what any of them imports stays imported.
SCRIPT = """
import json, sys
from typer.main import get_command
from firedamp.cli.app import app, main

def status(*words):
    sys.argv[1:] = words
    try:
        main()
    except SystemExit as ended:
        return ended.code

commands = [[], *([name] for name in get_command(app).commands), ["grafana", "push"]]
helped = [status(*command, "--help") for command in commands]
misused = [status(*words.split()) for words in ("", "nonsense", "run --nonsense", "run --workers 0", "report")]
print(json.dumps([helped, misused, [name for name in ("ray", "pyarrow") if name in sys.modules]]))
"""


def test_help_and_usage_errors_import_neither_ray_nor_arrow():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    helped, misused, heavy = json.loads(done.stdout.splitlines()[-1])
    assert (set(helped), set(misused), heavy) == ({0}, {2}, [])
    assert len(helped) > 10
