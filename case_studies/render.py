"""Run tutorials, and write each as a page with its output and figures.

python case_studies/render.py shuffled_wages [more names]
ruff format docs
"""

import ast
import contextlib
import io
import logging
import re
import sys
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pymc

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"


def run_cell(code, namespace):
    """What the cell prints, and its last expression's value, as a notebook shows them."""
    tree, printed = ast.parse(code), io.StringIO()
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with contextlib.redirect_stdout(printed):
        exec(compile(tree, "cell", "exec"), namespace)
        if last is not None:
            value = eval(compile(ast.Expression(last.value), "cell", "eval"), namespace)
            if type(value).__module__.split(".")[0] in ("pandas", "pm_shuffle"):
                print(value)
    return printed.getvalue().rstrip()


def render(name):
    source = HERE / "tutorials" / f"{name}.py"
    # A script needs its guard to start processes, but a notebook does not.
    head, *body = re.split(r"^if __name__ == .*\n", source.read_text(), flags=re.MULTILINE)
    script = head + textwrap.dedent("".join(body))
    _, *cells = re.split(r"^# %%(.*)\n", script, flags=re.MULTILINE)
    parts, figures, namespace = [], 0, {"__name__": "__main__", "__file__": str(source)}
    for kind, text in zip(cells[::2], map(str.strip, cells[1::2]), strict=True):
        if "markdown" in kind:
            parts.append(re.sub(r"^# ?", "", text, flags=re.MULTILINE))
            continue
        parts.append(f"```python\n{text}\n```")
        if output := run_cell(text, namespace):
            parts.append(f"```text\n{output}\n```")
        for number in plt.get_fignums():
            figures += 1
            path = f"figures/{name}-{figures}.png"
            plt.figure(number).savefig(DOCS / path, dpi=80, bbox_inches="tight")
            parts.append(f"![Figure {figures}](../{path})")
        plt.close("all")
    parts.append(f"To run this page: `python case_studies/tutorials/{name}.py`.")
    (DOCS / "tutorials" / f"{name}.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    plt.switch_backend("agg")
    logging.getLogger(pymc.__name__).setLevel(logging.WARNING)
    for folder in ("figures", "tutorials"):
        (DOCS / folder).mkdir(exist_ok=True)
    for each in sys.argv[1:]:
        render(each)
