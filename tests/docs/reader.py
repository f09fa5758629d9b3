"""Follows a page as its reader would: types its commands, saves its files, and checks the output that it shows."""

import io
import logging
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from typer.testing import CliRunner

from funnelrank.cli.commands import app
from funnelrank.console import log_to_stderr
from tests.docs.output import missing_lines
from tests.docs.pages import FENCE, FILE_NAME
from tests.server.client import serving
from tests.servers.processes import LOOPBACK, TOOLS, free_ports, inherited_env, running, tool, wait_until
from tests.servers.ray_cluster import ray_home


class Reader(ExitStack):
    """Works in the current folder. Servers listen on free ports, and on loopback alone."""

    def __init__(self, scratch, **variables):
        super().__init__()
        self.scratch, self.port, self.background = scratch, 8080, self.enter_context(ExitStack())
        self.env = inherited_env() | self.enter_context(ray_home()) | variables
        self.env["PATH"] += f"{os.pathsep}{TOOLS}"

    def follow(self, page):
        printed = ""
        for language, block in FENCE.findall(page):
            if language == "sh":
                printed = "".join(map(self.type, _commands(block)))
            elif language == "python":
                with redirect_stdout(io.StringIO()) as output:
                    exec(block, {})
                printed = output.getvalue()
            elif language == "text":
                assert missing_lines(block, printed) == [], printed
            elif file := FILE_NAME.match(block):
                Path(file[1]).write_text(block)
            else:
                assert language == "yaml"  # a part of a job, which test_pages.py loads

    def type(self, command):
        """Returns what the command printed, and fails if it does."""
        match shlex.split(command):
            case ["cd", folder]:
                os.chdir(folder)
            case ["funnelrank", "serve", bundle, *options, "&"]:
                options = [Path(each).resolve() if Path(each).exists() else each for each in options]
                self.port = self.background.enter_context(serving(Path(bundle).resolve(), self.scratch, *options)).port
            case ["ray", "start", *options, "&"]:
                self._start_ray(options)
            case ["kill", "%1"]:
                self.background.close()
            case ["funnelrank", *words]:
                return funnelrank(words)
            case [program, *_]:
                if not shutil.which(program, path=self.env["PATH"]):
                    tool(program)  # which skips the test, and says how to get the program
                done = self.shell(command)
                assert done.returncode == 0, f"{command}\n{done.stdout}"
                return done.stdout
        return ""

    def shell(self, command):
        command = ["bash", "-c", command.replace(":8080", f":{self.port}")]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, env=self.env, text=True, timeout=900, **output)

    def _start_ray(self, options):
        gcs, dashboard = free_ports(2)
        ports = [f"--port={gcs}", f"--dashboard-port={dashboard}", "--dashboard-agent-listen-port=0"]
        # Ray asks a metadata address about any TPU that it finds.
        command = ["ray", "start", *options, *ports, f"--node-ip-address={LOOPBACK}", '--resources={"TPU": 0}']
        process = self.background.enter_context(running(command, self.env, log := Path("ray.log").resolve()))
        wait_until(lambda: "Ray runtime started" in log.read_text(), process, log)
        self.env["RAY_API_SERVER_ADDRESS"] = f"http://{LOOPBACK}:{dashboard}"


def _commands(block):
    """A command ends at a line's end, but for an escaped one and one within quotes, or at `&&`."""
    lines = re.findall(r"(?:[^'\n]|'[^']*')+", block.replace("\\\n", ""))
    return [command for line in lines for command in line.split(" && ")]


def funnelrank(words):
    """Runs in this process, so that torch loads once."""
    words, file = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    logger = logging.getLogger("funnelrank")
    before = logger.handlers, logger.propagate, logger.level
    log_to_stderr()
    try:
        done = CliRunner().invoke(app, words, catch_exceptions=False)
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
    assert done.exit_code == 0, f"funnelrank {shlex.join(words)}\n{done.output}"
    if file:
        Path(file).write_text(done.stdout)
    return done.output
