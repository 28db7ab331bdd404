"""The other end of the `start` fixture."""

import json
import os
import sys


def answer_calls(target):
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        for method, arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(target, method)(**arguments)), file=answers, flush=True)
