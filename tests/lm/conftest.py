import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def ask():
    """Calls a function of transformers_oracle.py, by its name."""
    command = [sys.executable, Path(__file__).with_name("transformers_oracle.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as oracle:

        def ask(*question):
            print(json.dumps(question, default=str), file=oracle.stdin, flush=True)
            return json.loads(oracle.stdout.readline())

        yield ask
