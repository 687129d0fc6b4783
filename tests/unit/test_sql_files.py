"""Where the SQL of MCP's run_sql reads a file. No room starts here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandroom.server.mcp import sql_files


def rewritten(sql):
    paths = {source: "a.csv" for source in sql_files.sources(sql) if source.text in ("a", "a.csv")}
    return sql_files.rewrite(sql, paths).replace(sql_files.table_for("a.csv"), "T")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select * from 'a.csv' where 1", 'select * from T AS "a" where 1'),
        ('FROM "a.csv" x JOIN a.csv AS y', "FROM T x JOIN T AS y"),
        ("FROM read_csv_auto( 'a.csv', header=true );", 'FROM T AS "a";'),
        ("SELECT 'it''s' FROM a", "SELECT 'it''s' FROM T AS a"),
    ],
)
def test_a_file_becomes_its_table(sql, expected):
    assert rewritten(sql) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 WHERE name IS DISTINCT FROM 'a.csv'",
        "SELECT extract(year FROM a)",
        "DELETE FROM a",
        "COPY t (n) FROM 'a.csv'",
        "WITH a(n) AS (SELECT 1) SELECT * FROM a",
        "CREATE TABLE IF NOT EXISTS a (n); SELECT * FROM a",
        "FROM read_csv('a.csv', delim=';')",
        "FROM a.b JOIN a(1)",
    ],
)
def test_anything_else_is_left_alone(sql):
    assert rewritten(sql) == sql


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([" FROM ", "a.csv", "a", "'", '"', "--", "/*", " ", "("])))
def test_strings_and_comments_are_left_alone(pieces):
    text = "".join(pieces)
    doubled = text.replace("'", "''")
    sql = f"SELECT '{doubled}' /* {text} */ -- {text}"
    assert rewritten(sql) == sql
