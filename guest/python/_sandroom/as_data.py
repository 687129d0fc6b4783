"""Tables and charts as data, which a named context adds to their outputs."""

import json
import sys
from typing import Any

TABLE, CHART = "application/vnd.sandroom.table+json", "application/vnd.sandroom.chart+json"
_MAX_CELLS = 1_000_000  # of a table


def _table(value: Any) -> dict[str, str]:
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(value, pandas.DataFrame)) or value.size > _MAX_CELLS:
        return {}
    columns = {
        str(name): json.loads(column.to_json(orient="values", date_format="iso"))
        for name, column in value.items()
    }
    return {TABLE: json.dumps(columns)}


def _chart(value: Any) -> dict[str, str]:
    figures = sys.modules.get("matplotlib.figure")
    if not (figures and isinstance(value, figures.Figure)):
        return {}
    from _sandroom.charts import describe

    return {CHART: json.dumps(describe(value), allow_nan=False)}


def as_data(value: Any) -> dict[str, str]:
    try:
        return _table(value) | _chart(value)
    except (ValueError, TypeError, OverflowError):  # it still has its picture or its HTML
        return {}
