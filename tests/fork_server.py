"""Runs Python programs in forks of a process that has already imported torch or the frameworks.

Those imports take 2 to 7 seconds, which is far longer than most test programs run.

`fork_server.py serve SOCKET MODULE...` starts a server. `fork_server.py run SOCKET ARGUMENT...`
stands in for `python ARGUMENT...`: the fork gets the client's file descriptors, environment,
directory and signals, and the client exits as the fork does. Killing the client kills the fork.

A fork's `sys.executable` is that client, so the processes that it starts are preloaded too.
A fork joins its threads and runs its exit handlers, but does not finalize the interpreter. Tests
of imports or of finalization need a new interpreter.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from types import ModuleType

# The client, which starts for every program, does not need these.
lazy import inspect
lazy import weakref

MAX_DESCRIPTORS = 250  # Linux passes 253 in one message


def list_inherited_descriptors():
    descriptors = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(descriptor):
                descriptors.append(descriptor)
    return descriptors


def run_client(socket_path, arguments):
    descriptors = list_inherited_descriptors()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(socket_path)
    socket.send_fds(connection, [b"\0"], descriptors)
    for descriptor in set(descriptors) - {0, 1, 2}:
        os.close(descriptor)
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "descriptors": descriptors,
    }
    connection.sendall(json.dumps(request).encode() + b"\n")
    replies = connection.makefile()
    pid = int(replies.readline())
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda signal_number, _: os.kill(pid, signal_number))
    exit_code = int(replies.readline())
    if exit_code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def preload_modules(module_names):
    """Import the modules, and do once what each fork would otherwise repeat."""
    gc.disable()  # imports create few cycles, and collections take a quarter of their time
    for name in module_names:
        importlib.import_module(name)
    # torchrun calls inspect.stack(), whose first call resolves the path of every module.
    inspect.stack()
    # For a frame whose file it cannot map to a module, inspect scans all modules at every call.
    inspect.modulesbyfile["<frozen runpy>"] = "runpy"
    # These deregister torch's operators one by one, in a process that is about to exit.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    gc.freeze()  # a fork's garbage collections then skip the preloaded objects
    gc.enable()


def serve(socket_path, module_names):
    """Serve until standard input closes. In each fork, return the request that it must run."""
    preload_modules(module_names)
    # pyarrow's allocator has a background thread, which handles forks.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", module="__main__")
    listener = socket.create_server(socket_path, family=socket.AF_UNIX)
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    pid_by_connection = {}
    print("ready", flush=True)
    while True:
        watched = [listener, sys.stdin, signal_reader, *pid_by_connection]
        readable, _, _ = select.select(watched, [], [])
        if sys.stdin in readable:
            for pid in pid_by_connection.values():
                kill_program(pid)
            os._exit(0)
        # A client sends nothing after its request, so a readable connection has been closed.
        for connection in pid_by_connection.keys() & readable:
            kill_program(pid_by_connection.pop(connection))
            connection.close()
        if signal_reader in readable:
            signal_reader.recv(4096)
            report_exit_codes(pid_by_connection)
        if listener in readable and (request := fork_program(listener, pid_by_connection)):
            break
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for server_socket in (listener, signal_reader, signal_writer, *pid_by_connection):
        server_socket.close()
    renumber_descriptors(request.pop("received_descriptors"), request.pop("descriptors"))
    return request


def fork_program(listener, pid_by_connection):
    """Accept a request and fork. Return the request in the child, and None in the server."""
    connection, _ = listener.accept()
    _, descriptors, _, _ = socket.recv_fds(connection, 1, MAX_DESCRIPTORS)
    with connection.makefile() as requests:
        line = requests.readline()
    if line.endswith("\n"):  # otherwise the client has been killed
        pid = os.fork()
        if pid == 0:
            os.setpgid(0, 0)
            connection.close()
            return {**json.loads(line), "received_descriptors": descriptors}
        pid_by_connection[connection] = pid
        send_number(connection, pid)
    else:
        connection.close()
    for descriptor in descriptors:
        os.close(descriptor)
    return None


def report_exit_codes(pid_by_connection):
    """Reap the programs that have exited, and send each exit code to its client."""
    connection_by_pid = {pid: connection for connection, pid in pid_by_connection.items()}
    with suppress(ChildProcessError):  # no child is left
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if connection := connection_by_pid.get(pid):
                send_number(connection, os.waitstatus_to_exitcode(status))
                del pid_by_connection[connection]
                connection.close()


def send_number(connection, number):
    with suppress(OSError):  # the client may have been killed
        connection.sendall(b"%d\n" % number)


def renumber_descriptors(descriptors, targets):
    # A descriptor may have the number that another needs, so all move above the targets first.
    copies = [
        fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(targets) + 1) for descriptor in descriptors
    ]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, target in zip(copies, targets, strict=True):
        os.dup2(copy, target)
        os.close(copy)


def kill_program(pid):
    for kill in (os.killpg, os.kill):  # the program may not have made its process group yet
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def run_program(arguments, environment, directory):
    """Do what `python` does with a script, `-c` or `-m`."""
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    # Separate processes do not share the state of their random generators.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    # torchrun and multiprocessing pass these, and the server already runs as they ask.
    while arguments[0] in ("-u", "-B"):
        arguments = arguments[1:]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path[0] = directory
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    sys.modules["__mp_main__"] = module  # multiprocessing made this alias when it was preloaded
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path[0] = ""
        code = compile(arguments[1], "<string>", "exec")
    else:
        sys.argv = arguments
        module.__file__ = os.path.abspath(arguments[0])
        sys.path[0] = os.path.dirname(module.__file__)
        with open(module.__file__, "rb") as file:
            code = compile(file.read(), module.__file__, "exec")
    exec(code, vars(module))


def run_and_exit(request):
    """Run the program, and exit without unloading torch, which takes longer than most programs."""
    exit_code = 0
    try:
        run_program(**request)
    except SystemExit as error:
        exit_code = error.code or 0
        if not isinstance(exit_code, int):
            print(exit_code, file=sys.stderr)
            exit_code = 1
    except BaseException:
        traceback.print_exc()
        exit_code = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(exit_code)


if __name__ == "__main__":
    server_module = sys.modules["__main__"]  # stays alive after `run_program` replaces it
    mode, socket_path, *rest = sys.argv[1:]
    if mode == "run":
        run_client(socket_path, rest)
    else:
        request = serve(socket_path, rest)
        executable = os.path.join(os.path.dirname(socket_path), "python")
        sys.executable = executable
        importlib.import_module("multiprocessing.spawn").set_executable(executable)
        run_and_exit(request)
