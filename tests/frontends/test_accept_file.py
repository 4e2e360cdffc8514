import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.frontends.gate.accept_file import MAX_FILE_BYTES, AcceptedFault, AcceptFile

FILE = Path("accepted.toml")

CLEAN = """[[accept]]
target = "ops.py:a"
cause = "layouts:raises:view"
reason = "Never transposed: é."

[[accept]]
cause = "empty:crash:pdist"
reason = "No empty batches."
"""
REORDERED = """# A comment.
[[ accept ]]  # another
reason = '''
No empty batches.
'''
cause = 'empty:crash:pdist'
	[[accept]]
	reason="Never transposed: é."
	# in the middle
	"cause" = " layouts:raises:view "
	target = "./ops.py:a\""""


def read(content):
    FILE.write_bytes(content if isinstance(content, bytes) else content.encode())
    return AcceptFile.read(FILE)


@pytest.mark.parametrize("text", [CLEAN, REORDERED])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_file_works_as_people_save_it(text, newline, encoding):
    entries = read(text.replace("\n", newline).encode(encoding)).entries
    assert {(entry.target, entry.cause, entry.reason) for entry in entries} == {
        ("ops.py:a", "layouts:raises:view", "Never transposed: é."),
        ("", "empty:crash:pdist", "No empty batches."),
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('reason = "No empty batches."', "reason = No empty batches", "line 8"),
        ('reason = "No empty batches."\n', 'reason = "No empty', "line 8"),
        ('reason = "No empty batches."', 'reasons = "x"', "line 8: Unknown key 'reasons'. Did you mean 'reason'"),
        ('reason = "No empty batches."', 'reason = " "', "line 8: reason must be text"),
        ('reason = "No empty batches."', "", "line 6: this entry has no reason"),
        ('cause = "empty:crash:pdist"', 'cause = ["a:b"]', "line 7: cause must be text"),
        ('cause = "empty:crash:pdist"', 'cause = "pdist"', "line 7: 'pdist' is no cause"),
        ('"ops.py:a"', '"ops.py"', "line 2: 'ops.py' is no target"),
        ("\n\n[[accept]]", "\n\n[[accepted]]", "line 6: each entry must begin"),
        ("\n\n[[accept]]", "\n\n", "line 7"),
        ("[[accept]]\ntarget", "target", "line 1: each entry must begin"),
    ],
)
def test_a_mistake_names_its_line(old, new, message):
    with pytest.raises(ks.KernelscopeError, match=rf"accepted\.toml.*{message}"):
        read(CLEAN.replace(old, new))


def test_a_file_that_cannot_be_read_names_the_cause():
    with pytest.raises(ks.KernelscopeError, match="does not exist"):
        AcceptFile.read(FILE)
    with pytest.raises(ks.KernelscopeError, match="line 4: this is not UTF-8"):
        read(CLEAN.encode("latin-1"))
    with pytest.raises(ks.KernelscopeError, match="limit of 256 KiB"):
        read("#" * (MAX_FILE_BYTES + 1))


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_an_update_keeps_every_other_line_and_the_files_mode(newline, encoding):
    file = read(f"# Ours.\n{CLEAN}# The end.\n".replace("\n", newline).encode(encoding))
    FILE.chmod(0o640)
    file.update([AcceptedFault("batch:wrong:mean", "Meant.", "ops.py:b")], file.entries[:1])
    expected = '# Ours.\n[[accept]]\ncause = "empty:crash:pdist"\nreason = "No empty batches."\n# The end.\n\n'
    expected += '[[accept]]\ntarget = "ops.py:b"\ncause = "batch:wrong:mean"\nreason = "Meant."\n'
    assert FILE.read_bytes() == expected.replace("\n", newline).encode(encoding)
    assert FILE.stat().st_mode & 0o777 == 0o640


def test_an_edit_made_during_the_run_is_not_overwritten():
    file = read(CLEAN)
    FILE.write_text("# mine")
    with pytest.raises(ks.KernelscopeError, match="edited during the run"):
        file.update([], file.entries)
    assert FILE.read_text() == "# mine"


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_is_written_as_valid_toml(text):
    (entry,) = tomllib.loads(str(AcceptedFault(text, text, text)))["accept"]
    assert len(entry["cause"]) == len(text)
    assert entry["cause"] == text or not text.isprintable()
