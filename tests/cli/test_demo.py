import re
from pathlib import Path

from feedloom.ingest.sample import World


def test_demo_shows_two_personalised_pages_without_duplicates(run_cli):
    status, out, err = run_cli("demo", "--save", "world")
    assert (status, err) == (0, "")
    rows = re.findall(r"^ *\d+ +(\S.*?)  .* (\w+) *$", out, re.MULTILINE)
    assert len(rows) == 35
    interests = World().get_median_user().interests
    personal, anonymous = (sum(topic in interests for _, topic in page) for page in (rows[:10], rows[20:30]))
    assert personal >= 7 > anonymous
    assert len({title for title, _ in rows[:20]}) == 20
    (subtopic,) = re.findall(r'just added: "Help me get started with (.+)"', out)
    assert all(subtopic in title.lower() for title, _ in rows[30:])
    assert "personal beats popular by" in out
    assert run_cli(*out.splitlines()[-1].removeprefix("Next: feedloom ").split()).status == 0
    assert "exists already" in run_cli("demo", "--save", "world").err


def test_the_example_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
