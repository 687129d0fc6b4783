"""The dashboard's pages for the audit trail and usage, in Chromium."""

# ruff: noqa: F811 (the fixtures are imported)

import csv
import json
import re
from datetime import UTC, datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect
from support.dashboard import (  # noqa: F401
    MARKUP,
    browser,
    client,
    follow,
    page,
    press,
    shows,
    sign_in,
    token,
)
from support.server import Served

import sandroom
from sandroom import Network, Room
from sandroom.api.settings import Settings
from sandroom.store import usage
from sandroom.store.backends import open_store


@pytest.fixture(scope="module")
def served(home, guest_tools, tmp_path_factory):
    rates = tmp_path_factory.mktemp("rates") / "rates.toml"
    rates.write_text('currency = "EUR"\nroom = 0.5\n')
    with Served("--rates", rates) as server:
        yield server
        assert not server.logged("failure")


def stop_the_clock(page, moment, zone):
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": zone})
    page.clock.set_fixed_time(moment)


def downloaded(page):
    with page.expect_download() as saved:
        press(page, "Download CSV")
    with saved.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_yesterdays_denial_in_a_closed_room(page, token, client, servers):
    allowed, other, name = servers.start(), servers.start(), f'=1,"{MARKUP}'
    Room(client=client, wall="isolate").close()
    with Room(client=client, network=Network([allowed.rule]), labels={"name": name}) as room:
        room.exec(f"curl {allowed.url}/fine; curl {other.url}/refused")
        for _ in range(12):
            room.exec("true")
    (denial,) = room.events(type="network.denied")
    stop_the_clock(page, datetime.fromtimestamp(denial.time, UTC) + timedelta(1), "Asia/Kathmandu")
    rows = page.locator(".trail tbody tr")
    sign_in(page, token, f"/#/rooms/{room.id}")
    expect(rows).to_have_count(25)
    press(page, "Show older")
    shows(page, "/fine", "room.created", within=".trail")

    follow(page, "Audit")
    shows(page, "Audit", within="h1")  # the room's page has something labelled Room too
    page.get_by_label("Room", exact=True).fill(name)
    press(page, "Denied")
    press(page, "Today")
    shows(page, "No event matches")
    press(page, "Yesterday")
    expect(rows).to_have_text([re.compile(rf"{room.id}network\.denied.*/refused")])
    assert "T18%3A15%3A00Z&until=" in page.url  # midnight there
    page.reload()
    expect(page.get_by_label("Room", exact=True)).to_have_value(name)
    expect(page.get_by_label("From")).to_have_value(re.compile("T00:00$"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, f"Copy the rule {other.rule}")
    shows(page, "Copied", within="#alerts")
    assert page.evaluate("navigator.clipboard.readText()") == other.rule
    (line,) = downloaded(page)
    assert (line["room_name"], json.loads(line["detail"])) == (f"'{name}", denial.detail)

    page.get_by_label("Text").fill("re_used")
    page.keyboard.press("Enter")
    shows(page, "No event matches")
    page.go_back()
    follow(page, name)
    shows(page, "room.closed", within=".trail")
    page.goto("/#/audit?since=soon")
    shows(page, "no valid time")


def test_who_may_read_which_records(served):
    tenant = (client := served.client()).storage().tenant
    with Room(client=client, wall="isolate", labels={"name": "mine", "note": "canary"}) as room:
        pass
    auditor = served.http(served.token(tenant, ["audit"]))
    asked = {"text": "MINE", "newest_first": True, "page_size": 1}
    newest = auditor.get("/api/events", params=asked).json()
    older = auditor.get("/api/events", params=asked | {"cursor": newest["next"]}).json()
    assert [e["type"] for e in newest["items"] + older["items"]] == ["room.closed", "room.created"]
    assert "canary" not in auditor.get("/api/events").text
    assert auditor.get("/api/closed-rooms").status_code == 403
    assert sandroom.closed_rooms(client=client)[0].labels["note"] == "canary"
    operator = served.http(served.token(scopes=["rooms", "audit", "usage", "operator"]))
    for path in ("/api/events", "/api/closed-rooms"):
        assert operator.get(path, params={"room": room.id}).json()["items"] == []
        assert operator.get(path, params={"all_tenants": True}).status_code == 400


def add_usage(served, tenant, *entries):
    with open_store(Settings(home=served.home)).transaction() as sql:
        for moment, rooms in entries:
            used = {"container": [rooms, 1800, 45, 3600 << 30, 1 << 20, 1 << 20]}
            usage.add(sql, [(tenant, moment.timestamp(), used)])


def test_usage_in_the_viewers_days(page, served):
    summer, winter = (timezone(-timedelta(hours=hours)) for hours in (2.5, 3.5))
    add_usage(
        served,
        "charted",
        (datetime(2020, 10, 31, 23, 59, tzinfo=summer), 1000),
        (datetime(2020, 11, 1, 0, 0, tzinfo=summer), 200),
        (datetime(2020, 11, 1, 23, 59, tzinfo=winter), 100),  # that day had 25 hours
        (datetime(2020, 11, 2, 0, 0, tzinfo=winter), 10),
        (datetime(2020, 11, 2, 9, 59, tzinfo=winter), 30),
    )
    stop_the_clock(page, datetime(2020, 11, 2, 12, tzinfo=winter), "America/St_Johns")
    sign_in(page, served.token("charted"), "/#/usage?tenant=another")
    totals = ["40", "1 h", "1.5 min", "2 GiB·h", "4 MiB", "20.00 EUR"]
    expect(page.locator(".total")).to_have_text(totals)
    expect(page.get_by_label("Storage")).to_contain_text("0 B of 100 GiB")
    expect(page.get_by_label("Tenant")).to_have_count(0)
    bars = page.get_by_role("region", name="Rooms started").locator("rect.wall")
    older, newer = (bar.bounding_box() for bar in bars.all())
    assert older["x"] < newer["x"] and newer["height"] == pytest.approx(3 * older["height"], 0.02)
    press(page, "7 days")
    press(page, "Table")
    page.reload()
    figures = page.get_by_label("Figures").locator("td:nth-child(-n + 2)")
    expect(figures).to_have_text(["Oct 31", "1,000", "Nov 1", "300", "Nov 2", "40"])
    lines = [(line["time"], line["rooms"], line["cost"]) for line in downloaded(page)]
    assert lines[1:] == [
        ("2020-11-01T02:30:00Z", "300", "150"),
        ("2020-11-02T03:30:00Z", "40", "20"),
    ]


def test_an_operator_sees_every_tenants_usage(page, served):
    moment = datetime(2019, 6, 1, 12, tzinfo=UTC)
    add_usage(served, "first", (moment, 3))
    add_usage(served, "second", (moment, 4))
    stop_the_clock(page, moment, "UTC")
    sign_in(page, served.token(scopes=["usage", "operator"]), "/#/usage")
    rooms = page.locator(".total").first
    expect(rooms).to_have_text("7")
    expect(page.locator("tr[data-key=first]")).to_contain_text("1.50 EUR")
    follow(page, "second")
    expect(rooms).to_have_text("4")
    page.reload()
    expect(rooms).to_have_text("4")
    page.get_by_role("combobox", name="Tenant").select_option("first")
    expect(rooms).to_have_text("3")
    assert {line["tenant"] for line in downloaded(page)} == {"first"}
