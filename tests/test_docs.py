"""The docs say what the code does."""

import re

import tracekit
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "sample_traces" / "README.md", *(ROOT / "docs").glob("*.md")]


def test_every_public_view_and_column_is_documented_and_no_other(stall_file):
    documented = {}
    for section in (ROOT / "docs" / "sql.md").read_text().split("\n## ")[1:]:
        first_cells = " ".join(re.findall(r"^\|([^|]*)\|", section, flags=re.MULTILINE))
        documented[section.split("\n")[0]] = set(re.findall(r"`(\w+)`", first_cells))
    columns = tracekit.open(stall_file).sql("""
        SELECT table_name, column_name FROM information_schema.columns
        WHERE table_catalog = current_database() AND NOT starts_with(table_name, '_')
    """)
    assert {name: set(group.column_name) for name, group in columns.groupby("table_name")} == documented


def test_links_and_sample_paths_lead_somewhere():
    targets = []
    for page in PAGES:
        text = page.read_text()
        targets += [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
        targets += [ROOT / path for path in re.findall(r"sample_traces/[\w.-]+\.gz", text)]
    assert targets
    assert [target for target in targets if not target.exists()] == []
