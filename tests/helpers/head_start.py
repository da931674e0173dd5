"""Starts a program many times for the price of one set of imports, which are most of a short run.

head_start.py serve LISTENER MODULE:FUNCTION calls the function, which imports and returns the program's `main`
head_start.py run SOCKET [ARGUMENT ...]      stands for the program, which runs in a fork of the first process
"""

import atexit
import functools
import gc
import json
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import threading
import traceback


@functools.cache
def with_head_start(prepare):
    """The command that takes the program's place. The program gets its arguments, environment and output."""
    from megatron_rl.runtime.child_process import ChildProcess, child_environment

    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/socket"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", __name__, "serve", str(listener.fileno()), prepare]
        server = ChildProcess(command, child_environment(), pass_fds=[listener.fileno()])
    atexit.register(lambda: (server.stop(), folder.cleanup()))
    return sys.executable, "-I", __file__, "run", address


def run(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        sys.exit(0 if connection.recv(2) == b"ok" else 1)


def serve(descriptor, prepare):
    listener, main = socket.socket(fileno=int(descriptor)), pkgutil.resolve_name(prepare)()
    gc.freeze()
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                run_in_fork(main, connection)


def run_in_fork(main, connection):
    def end_with_all_children():
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    try:
        for target, output in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
            os.dup2(output, target)
        sys.argv[1:], environment = json.loads(connection.makefile().readline())
        os.environ.update(environment)
        # The connection closes when the command that stands for this process ends.
        threading.Thread(target=lambda: (connection.recv(1), end_with_all_children()), daemon=True).start()
        main()
        sys.stdout.flush()
        connection.sendall(b"ok")
    except BaseException:
        traceback.print_exc()
    finally:
        end_with_all_children()


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
