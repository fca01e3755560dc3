"""`python -m benchmarks` lists the benchmarks, and `python -m benchmarks NAME [ARGS]` runs one."""

import ast
import runpy
import sys
from pathlib import Path

GROUPS = ("throughput", "planning", "correctness", "storage")
FILES = {file.stem: file for group in GROUPS for file in sorted(Path(__file__).with_name(group).glob("*.py"))}


def listing() -> str:
    """It imports none of them, since some need packages that are not installed."""
    lines = ["usage: python -m benchmarks NAME [ARGS]. Each takes --help."]
    width = max(map(len, FILES)) + 2
    for group in GROUPS:
        lines += ["", group]
        for name, file in FILES.items():
            if file.parent.name == group:
                docstring = ast.get_docstring(ast.parse(file.read_text())) or ""
                lines.append(f"  {name:<{width}}{docstring.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    if len(sys.argv) == 1 or sys.argv[1] in ("-h", "--help"):
        return print(listing())
    name = sys.argv.pop(1)
    if name not in FILES:
        sys.exit(f"There is no benchmark {name}. Use one of {', '.join(FILES)}.")
    # As the main module, so that the processes which it spawns find its functions.
    runpy.run_module(f"benchmarks.{FILES[name].parent.name}.{name}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
