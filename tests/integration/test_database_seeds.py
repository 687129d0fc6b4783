"""Seed files as people save them, and `sandroom db`."""

# ruff: noqa: F811
import base64
import json
import re
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal

import duckdb
import psycopg
import pytest
from support import cli, must, need
from support.databases import db, failure, one, postgres  # noqa: F401

from sandroom import Database, InvalidRequestError, Limits, UnsupportedError

pytestmark = pytest.mark.family("database")

CLEAN = 'id,name,zip,price,day\n1,"Zoë, ""Z""",007,1.5,2024-02-29\n2,,123,2,2024-03-01\n'
SAVED = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "mixed": CLEAN.replace("\n", "\r\n", 1),
    "blank": "\n" + CLEAN.replace("\n2", "\n\n2") + ",,,,\n\n",
    "cut": CLEAN.strip(),
    "upper": CLEAN.replace("id,name", "ID, Name "),
    "semicolons": CLEAN.replace(",", ";").replace("ë;", "ë,"),
    "tabs": CLEAN.replace(",", "\t").replace("ë\t", "ë,"),
    "spaced": CLEAN.replace(",", ", ").replace("ë, ", "ë,") + "  \n",
    "trailing": CLEAN.replace("\n", ",\n"),
    "sep": "sep=,\r\n" + CLEAN,
    "title": "Goods in stock\n" + CLEAN,
    "german": 'id;name;zip;price;day\n1;"Zoë, ""Z""";007;1,5;29.02.2024\n2;;123;2;01.03.2024\n',
    "quoted": CLEAN.replace("2,,", '"2","",'),
}


def save(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def test_csv_as_people_save_it(db, tmp_path):
    day = str if db.engine == "sqlite" else date.fromisoformat
    expected = [
        (1, 'Zoë, "Z"', "007", 1.5, day("2024-02-29")),
        (2, None, "123", 2, day("2024-03-01")),
    ]
    for name, text in {"clean": CLEAN, **SAVED}.items():
        assert db.seed(save(tmp_path / f"My-{name}.CSV", text)) == 2, name
        rows = db.query(f"SELECT id, name, zip, price, day FROM my_{name} ORDER BY id").rows
        assert rows == expected, name
    assert db.seed(save(tmp_path / "more", "ZIP,id\n5,3\n"), table="my_clean", format="csv") == 1
    assert db.query("SELECT zip, name FROM my_clean WHERE id = 3").rows == [("5", None)]

    odd = 'x"); DROP TABLE my_clean; --'
    text = '"' + odd.replace('"', '""') + '",n\n"a\n\nb",1.0000000000000000001\n\\.,1\n'
    assert db.seed(save(tmp_path / "odd.csv", text), table="it's odd") == 2
    result = db.query('SELECT * FROM "it\'s odd"')
    assert result.columns[0].lower() == odd.lower()
    assert [(a, Decimal(n)) for a, n in result.rows] == [
        ("a\n\nb", Decimal("1.0000000000000000001")),
        ("\\.", 1),
    ]
    assert db.seed(save(tmp_path / "single.csv", "a\n1\n\\.\n2\n")) == 3
    check_values(db, tmp_path)
    check_options(db, tmp_path)


def check_values(db, folder):
    text = 'active,total,n,country\ntrue,"1,200.50",NA,NA\nFALSE,904.25,10,DE\nTrue,,9,FR\n'
    db.execute("CREATE TABLE old (active boolean, total numeric(9, 2), n int, country text)")
    for table in ("new", "old"):
        db.seed(save(folder / f"{table}.csv", text))
        assert one(db, f"SELECT count(*) FROM {table} WHERE active") == 2
        summary = db.query(f"SELECT sum(total), max(n), count(n), max(country) FROM {table}")
        assert summary.rows == [(2104.75, 10, 2, "NA")]


def check_options(db, folder):
    """Each error names the option that then loads the file."""
    db.execute("CREATE TABLE days (born date)")
    days = save(folder / "days.csv", "born\n01/02/2024\n03/04/2024\n")
    assert re.search("(?s)'born'.*date_order=", str(failure(db.seed, days)))
    db.seed(days, date_order="dmy")
    assert str(one(db, "SELECT min(born) FROM days")) == "2024-02-01"

    excel = save(folder / "excel.csv", "name\r\nZoë €\r\n", "cp1252")
    script = save(folder / "more.sql", "INSERT INTO excel VALUES ('Zoë €');", "cp1252")
    for file in (excel, script):
        assert "encoding=" in str(failure(db.seed, file))
        db.seed(file, encoding="cp1252")
    assert db.query("SELECT name FROM excel").rows == [("Zoë €",)] * 2
    with pytest.raises(InvalidRequestError, match="skip= does not apply"):
        db.seed(script, skip=1)
    with pytest.raises(InvalidRequestError, match="Did you mean 'encoding'"):
        db.seed(excel, encodng="cp1252")


def test_options_on_the_command_line_and_over_rest(served, tmp_path):
    seed = save(tmp_path / "t.csv", "name,born,n\nZoë,01/02/2024,1\n", "cp1252")
    other = save(tmp_path / "other.csv", CLEAN, "cp1252")
    command = ["db", "query", "--engine", "sqlite", "--seed", seed, "--seed", other, "--json"]
    assert "--encoding" in cli(*command, "SELECT 1").stderr
    flags = ["--encoding", "cp1252", "--date-order", "mdy", "--types", "t.n=text"]
    expected = [["Zoë", "2024-01-02", "1"]]
    assert json.loads(cli(*command, *flags, "SELECT * FROM t").stdout)["rows"] == expected

    http = served.http(served.token())
    url = "/api/databases/" + http.post("/api/databases", json={"engine": "sqlite"}).json()["id"]
    data = {"base64": base64.b64encode(seed.read_bytes()).decode()}
    upload = http.post(f"{url}/uploads", json={"data": data}).json()
    options = {"encoding": "cp1252", "date_order": "mdy", "types": {"n": "text"}}
    http.post(f"{url}/uploads/{upload}/seed", json={"format": "csv", "table": "t", **options})
    assert http.post(f"{url}/query", json={"sql": "SELECT * FROM t"}).json()["rows"] == expected
    http.delete(url)


def test_a_bad_seed_names_its_line_and_leaves_nothing(db, tmp_path):
    db.execute("CREATE TABLE t (a int PRIMARY KEY)")
    for name, text, encoding, words in [
        ("t.csv", "a\n1\n1\n", "utf-8", "(?i)unique|duplicate"),
        ("t.csv", "b\n1\n", "utf-8", "no column 'b'"),
        ("new.csv", "a,b\n1,2\n3\n", "utf-8", "line 3"),
        ("new.csv", 'a\n"open\n', "utf-8", "line 2"),
        ("new.csv", "a,A\n1,2\n", "utf-8", "same name"),
        ("new.csv", "", "utf-8", "name"),
        ("new.csv", "a\né\n", "latin-1", "UTF-8"),
        ("new.sql", "SELECT 1;", "utf-16", "UTF-16"),
        ("new.sql", "CREATE TABLE new (a int);\n\nDELETE FROM gone;", "utf-8", "new.sql: line 3"),
    ]:
        with pytest.raises(Exception, match=words):
            db.seed(save(tmp_path / name, text, encoding))
    assert one(db, "SELECT count(*) FROM t") == 0
    assert failure(db.query, "SELECT * FROM new").sqlstate == "42P01"
    with pytest.raises(FileNotFoundError):
        db.seed(tmp_path / "missing.sql")
    with pytest.raises(InvalidRequestError, match="format="):
        db.seed(tmp_path / "book.xlsx")


def test_sql_files(db, tmp_path):
    plain = "\ufeffCREATE TABLE t (a text);\r\nINSERT INTO t VALUES ('x;y');\r\n-- done"
    db.seed(save(tmp_path / "plain.sql", plain))
    db.seed(save(tmp_path / "own.sql", "BEGIN; INSERT INTO t VALUES ('b'); COMMIT;"))
    db.seed(save(tmp_path / "tidy.sql", "INSERT INTO t VALUES ('c');\nVACUUM;"))
    assert db.query("SELECT a FROM t ORDER BY a").rows == [("b",), ("c",), ("x;y",)]


def test_a_seed_has_a_deadline(postgres, tmp_path):
    slow = save(tmp_path / "slow.sql", "CREATE TABLE t (); SELECT pg_sleep(600);")
    assert failure(postgres.seed, slow, timeout=0.3).stopped_by == "timeout"
    postgres.execute("CREATE TABLE t ()", timeout=10)


def test_a_dump_loads(postgres, tmp_path):
    need("pg_dump")
    postgres.execute("CREATE TABLE t AS SELECT n, E'a\\t\\n' AS s FROM generate_series(1, 9) n")
    must("pg_dump", "-f", tmp_path / "dump.sql", postgres.dsn)
    with Database("postgres", seed=tmp_path / "dump.sql") as copy:
        assert copy.query("SELECT sum(n), min(s) FROM t").rows == [(45, "a\t\n")]


def test_parquet(tmp_path):
    path = tmp_path / "sales.parquet"
    duckdb.sql("SELECT range AS n, md5(range::text) AS s FROM range(200000)").to_parquet(str(path))
    assert path.stat().st_size > 4 << 20  # more than one piece
    with Database("duckdb", seed=[path]) as db:
        assert db.seed(path) == 200_000
        assert one(db, "SELECT sum(n) FROM sales") == 2 * sum(range(200_000))
        failure(db.seed, save(tmp_path / "bad.parquet", "not Parquet"))
    with pytest.raises(UnsupportedError, match="Parquet"):
        Database("sqlite", seed=path)
    with Database("sqlite", limits=Limits(disk="2MiB")) as db:
        with pytest.raises(OSError, match="No space"):
            db.seed(path, format="csv")
        db.execute("CREATE TABLE t AS SELECT zeroblob(500000)")


def test_the_query_command(tmp_path):
    seed = save(tmp_path / "goods.csv", CLEAN)
    sql = "SELECT name, price FROM goods WHERE id >= $1 ORDER BY id"
    done = cli("db", "query", "--seed", seed, "--param", "1", sql)
    assert done.stdout == 'NAME      PRICE\nZoë, "Z"  1.5\nNULL      2\n'
    done = cli("db", "query", "--engine", "sqlite", "--json", "-", input="\ufeffSELECT x'00'")
    assert json.loads(done.stdout)["rows"] == [[{"bytes": "AA=="}]]
    done = cli("db", "query", "--engine", "sqlite", "SELECT * FROM missing")
    assert done.returncode == 1 and "42P01" in done.stderr


def test_the_start_command():
    command = [sys.executable, "-m", "sandroom", "db", "start"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with psycopg.connect(dsn := process.stdout.readline().strip()) as connection:
                assert connection.execute("SELECT 7").fetchone() == (7,)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    with pytest.raises(psycopg.OperationalError, match="refused"):
        psycopg.connect(dsn)
