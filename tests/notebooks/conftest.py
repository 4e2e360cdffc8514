import pytest

from claims import hold_run


@pytest.fixture(autouse=True)
def _every_page_says_what_its_rows_say(tmp_path):
    """Of whatever report a test has written: a built-in one, a target's, a diff or a notebook that failed."""
    yield
    for index in tmp_path.rglob("index.html"):
        hold_run(index.parent)
