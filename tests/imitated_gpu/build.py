"""python build.py LIBRARY compiles the imitated GPU for the installed torch."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

home, source = Path(find_spec("torch").origin).parent, Path(__file__).with_name("device.cpp")
command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", source, "-o", sys.argv[1]]
subprocess.run([*command, f"-L{home}/lib", "-ltorch_cpu", "-lc10"], check=True)
