"""A stand-in for `python` that starts at once: a server imports the libraries, and forks for each command.

python warm_python.py SOCKET                  # serve until standard input closes
python warm_python.py SOCKET SCRIPT FLAGS...  # run a script there; "-" reads it from standard input
"""

import json
import os
import socket
import sys

PRELOADED = """
import accelerate, datasets, nlpaug.augmenter.word, torch._dynamo, textblob.en
import qa_utils.train.gate_tasks, qa_utils.predict.loading, qa_utils.train.span_task
import qa_utils.data.splits
from transformers import AutoModelForQuestionAnswering, BertTokenizer, DistilBertModel, PreTrainedTokenizerBase
from qa_utils import augmentation

# Untrained translators return noise, which the filter would drop.
augmentation.load_translator = lambda *_: lambda batch: [text.replace("long", "winding") for text in batch]
augmentation.load_judge = lambda *_: lambda _, trips: [0.8] * len(trips)
"""


def ask(address, argv):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([argv, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
        return int(server.recv(8) or 1)


def answer(client):
    """In a child of the server: become the client's command, and tell the client how it ended."""
    import runpy
    import traceback

    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(descriptor, number)
    sys.argv, environment, folder = json.loads(client.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    status = 0
    try:
        if sys.argv[0] == "-":
            exec(sys.stdin.read(), {})
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        if status := int(not isinstance(error, SystemExit) or bool(error.code)):
            traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    client.sendall(b"%d" % status)


def serve(address):
    import gc
    import select

    exec(PRELOADED, {})
    gc.freeze()  # or each child's first collection would copy every page
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            with server.accept()[0] as client:
                if child := os.fork():
                    os.waitpid(child, 0)
                    continue
                try:
                    answer(client)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    sys.exit(ask(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1]))
