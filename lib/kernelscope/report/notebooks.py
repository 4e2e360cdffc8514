"""Finding notebooks, packaged or the user's own, and giving each the parameters that it declares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelscope.call.targets import split_target
from kernelscope.errors import UsageError, shorten, unknown_name
from kernelscope.files import read_limited
from kernelscope.report import parameters

TOPICS = ("grain_size", "memory_format", "tuner_trace", "empty_tensors", "overlap")
FIRST = "start_here"
MAX_NOTEBOOK_BYTES = 64 * 2**20

# Where a report's kernel saves its result. As a parameter it would stay in the executed notebook, and running that
# again would overwrite the report.
RESULT_VARIABLE = "KERNELSCOPE_RESULT"

# Set by --quick, for those notebooks that have it.
OPTIONAL = "quick"


@dataclass(frozen=True)
class Notebook:
    name: str
    node: Any
    folder: Path
    is_packaged: bool = False

    @property
    def title(self) -> str:
        lines = (line for cell in self.node.cells if cell.cell_type == "markdown" for line in cell.source.splitlines())
        return next((line[2:].strip() for line in lines if line.startswith("# ")), self.name)

    @property
    def _parameters_cell(self) -> str:
        return next((cell.source for cell in self.node.cells if "parameters" in cell.metadata.get("tags", [])), "")

    @property
    def declared(self) -> list[str]:
        return parameters.assigned_names(self._parameters_cell)

    def _untyped(self, name: str, value: object) -> Any:
        """It stays text if its default is some text, so that the version 1.10 does not become 1.1."""
        is_text = re.search(rf"""^{name}\s*(:[^=\n]+)?=\s*["'][^"']""", self._parameters_cell, re.MULTILINE)
        return value if is_text else parameters.parse_untyped(value)

    def _defines(self, name: str) -> bool:
        code = (cell.source for cell in self.node.cells if cell.cell_type == "code")
        return any(re.search(rf"(?<![\w.]){name}\b", source) for source in code)

    def take(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Its own share of the parameters, checked. A copy of a packaged notebook keeps the types of the original."""
        typed = parameters.PARSERS if "kernelscope" in self.node.metadata else {}
        names = {parameters.spelling(name): name for name in self.declared}
        values = {
            names[name]: parameters.parse(name, value) if name in typed else self._untyped(names[name], value)
            for name, value in given.items()
            if name in names
        }
        if (target := values.get("target")) and typed and target.isidentifier() and not self._defines(target):
            split_target(target)  # which refuses it
        # papermill would pass a tuple as text.
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def packaged() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "notebooks" if (package / "notebooks").is_dir() else package.parents[1] / "notebooks"
    return {path.stem: path for path in sorted(folder.glob("*.ipynb"))}


def _read(path: Path) -> Notebook:
    import nbformat  # a second to import, which a misspelt name should not wait for

    content = read_limited(path, MAX_NOTEBOOK_BYTES)
    try:
        node = nbformat.reads(content.decode("utf-8-sig"), as_version=4)
        nbformat.validate(node)
    except Exception as error:  # nbformat has no one type for a damaged file
        raise UsageError(f"{path} is not a readable notebook: {shorten(str(error))}") from None
    return Notebook(path.stem, node, path.absolute().parent, path in packaged().values())


def _locate(name: str) -> Path:
    path, own = Path(name).expanduser(), packaged()
    if path.suffix == ".ipynb" and (path.is_file() or len(path.parts) > 1):
        return path
    if (stem := parameters.spelling(name.removesuffix(".ipynb"))) in own:
        return own[stem]
    if ":" in name:
        raise UsageError(f"{name!r} looks like a target, not a notebook. Write --target {name}.")
    if re.fullmatch(r"[\d_.,e]+[])]?|[kmgt]i?b|s|min", name.lower()):
        raise UsageError(f"Unknown notebook {name!r}. If it is part of a value with spaces, put that value in quotes.")
    raise unknown_name("notebook", name, own)


def find(names: Sequence[str]) -> list[Notebook]:
    paths = list(dict.fromkeys(_locate(name) for name in names))
    stems = ["index", *(path.stem.lower() for path in paths)]
    if len(set(stems)) < len(stems):
        raise UsageError(f"Two pages of the report would be named {max(stems, key=stems.count)!r}. Rename a notebook.")
    return [_read(path) for path in paths]


def share_out(notebooks: Sequence[Notebook], given: Mapping[str, object]) -> list[dict[str, Any]]:
    known = {parameters.spelling(name) for notebook in notebooks for name in notebook.declared}
    for name in given:
        if name not in known and name != OPTIONAL:
            raise unknown_name("parameter", name, known)
    for notebook in notebooks if given.get("target") else ():
        if notebook.is_packaged and "target" not in notebook.declared:
            raise UsageError(f"The notebook {notebook.name} takes no target, and would report on its own example.")
    if given.get("save_to") and len(notebooks) > 1:
        raise UsageError(
            "save_to names one file, and several notebooks would write it. Each has its JSON in the report."
        )
    return [notebook.take(given) for notebook in notebooks]


def copy_packaged(folder: Path) -> None:
    """Copy the packaged notebooks, never over a file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in packaged().values():
            if not (folder / source.name).exists():
                with (folder / source.name).open("xb") as copy:
                    copy.write(source.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot put the notebooks in {folder}: {error.strerror}.") from None
