"""The reader of CSV seeds, which every engine shares. No room starts here."""

import csv
import io
from datetime import date
from decimal import Decimal

import pytest
from _sandroom.database.csv_file import CsvFile
from _sandroom.database.csv_layout import Options
from _sandroom.database.session import Failure
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import fields

from sandroom.api.databases import seed_options_for
from sandroom.api.operations.databases import SeedDatabase
from sandroom.server.mcp.tools import Seed

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "t.csv"

    def read(text, **options):
        """Gives the header and the rows, as an engine gets them."""
        path.write_bytes(text.encode())
        file = CsvFile(str(path), options, "t", {}, lambda: None)
        return [tuple(file.names), *file.rows()]

    return read


def test_every_surface_has_every_option():
    options = set(seed_options_for("csv"))
    assert set(Options.__annotations__) == options
    for kind in (SeedDatabase, Seed):
        assert options <= {field.name for field in fields(kind)}


@pytest.mark.parametrize(
    ("written", "loaded"),
    [
        (["007", "12"], ["007", "12"]),
        (["+15551234567", "NA"], ["+15551234567", "NA"]),
        (["192.168.100.200", "(1)"], ["192.168.100.200", "(1)"]),
        (["$5", "€6"], ["$5", "€6"]),
        (["1.2.10", "2.10.11"], ["1.2.10", "2.10.11"]),
        (["1,5", "12A", "NA"], ["1,5", "12A", "NA"]),
        (["$1,200.50", "(17.75)", "n/a"], ["1200.50", "-17.75", ""]),
        (
            ["2024-01-28T10:00:00", "2024-01-31T10:00"],
            ["2024-01-28 10:00:00", "2024-01-31 10:00:00"],
        ),
        (["1.200", "3,25"], ["1200", "3.25"]),
        (["1.200", "3.125"], ["1.200", "3.125"]),
        (["01/02/2024", "01/13/2024"], ["2024-01-02", "2024-01-13"]),
        (["2 Jan 2024", "Jan 3, 2024 1:05 PM"], ["2024-01-02 00:00:00", "2024-01-03 13:05:00"]),
    ],
)
def test_values(read, written, loaded):
    text = "id,value\n" + "".join(f'1,"{value}"\n' for value in written)
    assert [value for _, value in read(text)[1:]] == loaded


@pytest.mark.parametrize(
    ("text", "named", "options", "last_row"),
    [
        ("a;b\n1;1.200\n", "'b'", {"decimal": ","}, ("1", "1200")),
        ('a,b\n1,"1,200"\n', "'b'", {"decimal": "."}, ("1", "1200")),
        ("a,b\n1,01/02/24\n", "'b'", {"date_order": "dmy"}, ("1", "2024-02-01")),
        ("a\n13/01/2024\n01/13/2024\n", "'a'", {"types": {"a": "text"}}, ("01/13/2024",)),
        ("a,b\n1,2\n3,#DIV/0!\n", "'b'", {"null": ["#DIV/0!"]}, ("3", "")),
        ("a,b\nx,2\ny,3\nTotal,5\n", "'a'", {"skip_footer": 1}, ("y", "3")),
        ("Sales\nn\n1\n2\n", "'Sales'", {"skip": 1}, ("2",)),
        ("a,b\n1,2\n3\n", "'b'", {"fill": True}, ("3", "")),
        (",b\n0,x\n1,y\n", "Column 1", {"columns": ["", "b"]}, ("y",)),
        ("x,2\ny,3\n", "'2'", {"header": False, "columns": ["a", "b"]}, ("y", "3")),
    ],
)
def test_an_error_names_the_column_and_the_option(read, text, named, options, last_row):
    with pytest.raises(Failure) as raised:
        read(text)
    assert named in raised.value.message
    assert all(f"{name}=" in raised.value.hint for name in options)
    assert read(text, **options)[-1] == last_row


names = st.text(alphabet='xë,;|\t"\n ', max_size=6).map("N{}n".format)
amounts = st.decimals(-(10**7), 10**7, places=2)
days = st.dates(date(1900, 1, 1), date(2100, 1, 1))
tables = st.lists(
    st.tuples(names, st.integers(0, 999), amounts | st.none(), st.booleans(), days),
    min_size=1,
    max_size=6,
)
HEADER = ("name", "code", "amount", "active", "day")
DATE_FORMATS = {"%Y-%m-%d": "ymd", "%d.%m.%Y": "dmy", "%m/%d/%Y": "mdy", "%d %b %Y": "dmy"}


@seeded
@given(
    table=tables,
    delimiter=st.sampled_from(",;|\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from(
        ["", "\ufeff", "sep={}\n", "Sales by day\n", "Sales\n\n", "Sales, Q1\n", "\n"]
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), (" ", ",")]),
    missing=st.sampled_from(["", "NA", "#N/A", "null"]),
    date_format=st.sampled_from(list(DATE_FORMATS)),
)
def test_a_saved_table_loads_as_the_clean_one(
    read, table, delimiter, newline, above, quoting, marks, missing, date_format
):
    table = [("Ann", 7, Decimal("1.25"), True, table[0][-1]), *table]
    to_marks = str.maketrans(dict(zip(",.", marks, strict=True)))
    text, clean = io.StringIO(), [HEADER]
    text.write(above.format(delimiter).replace("\n", newline))
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerow(HEADER)
    for name, code, amount, active, day in table:
        name = name.replace("\n", newline)
        spelled = missing if amount is None else f"{amount:,}".translate(to_marks)
        writer.writerow([name, f"{code:03}", spelled, active, day.strftime(date_format)])
        plain = "" if amount is None else str(amount)
        clean.append((name, f"{code:03}", plain, str(int(active)), str(day)))

    options = {}
    no_day_shows_the_order = all(day.day <= 12 for *_, day in table)
    the_order_matters = any(day.day != day.month for *_, day in table)
    if date_format in ("%d.%m.%Y", "%m/%d/%Y") and no_day_shows_the_order and the_order_matters:
        with pytest.raises(Failure, match="date_order="):
            read(text.getvalue())
        options = {"date_order": DATE_FORMATS[date_format]}
    assert read(text.getvalue(), **options) == clean


PIECES = [*',;\t|"\n\r #-.(', "a", "b c", "1", "007", "1,2", "1.200", "1e999", "NA", "inf", "true"]
PIECES += ["Total", "sep=", "1/2/24", "2024-01-02", "13.01.2024", " 1:05", "Z", "$", "9" * 20]


@settings(seeded, max_examples=600)
@given(
    st.lists(st.sampled_from(PIECES), max_size=25).map("".join),
    st.sampled_from(
        [{}, {"fill": True}, {"skip": 1}, {"trim": False}, {"decimal": ",", "date_order": "ymd"}]
    ),
)
def test_any_text_gives_a_table_or_an_error_with_a_hint(read, text, options):
    try:
        header, *rows = read(text, **options)
    except Failure as failure:
        assert failure.hint
    else:
        assert all(header) and all(len(row) == len(header) for row in rows)
