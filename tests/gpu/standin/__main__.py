"""Runs a command with stand-in cards, which the processes that it starts get too."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
CANNOT_RUN = 77  # the Makefile knows this status


def built_library():
    """Compiles `device.cpp`, once for each version of it and of torch."""
    source, torch = HERE / "device.cpp", metadata.distribution("torch")
    version = hashlib.sha256(source.read_bytes() + torch.version.encode()).hexdigest()[:16]
    library = ROOT / ".tools" / f"standin-{version}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        include, lib, draft = torch.locate_file("torch/include"), torch.locate_file("torch/lib"), f"{library}.draft"
        linking = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lc10", "-ltorch_cpu"]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{include}", source, *linking, "-o", draft], check=True
        )
        os.replace(draft, library)
    return library


def main(cards, *command):
    if not (metadata.version("torch").endswith("+cpu") and shutil.which("g++")):
        print("Not run: the stand-in needs g++ and the CPU build of torch. See docs/install.md.", file=sys.stderr)
        sys.exit(CANNOT_RUN)
    paths = [HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "STANDIN_CARDS": cards,
        "STANDIN_LIBRARY": str(built_library()),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    os.execvpe(command[0], command, os.environ | environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
