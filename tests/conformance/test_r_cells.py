"""R cells, where the room has R."""

import base64
import datetime
import math

import pytest
from support import need

from sandroom import Limits, Room

pytestmark = pytest.mark.not_in_cluster("its image has no R")


@pytest.fixture
def r():
    need("Rscript")
    with Room(limits=Limits(output="256KiB")) as room:
        yield lambda code, **options: room.run(code, language="r", **options)


def test_variables_values_errors_and_timeouts(r, timeouts, long_grace):
    cell = r("x <- c(1.5, NA, Inf)\n'first'\ncat('é\\n'); warning('careful')\nx")
    assert (cell.stdout, cell.stderr) == ('[1] "first"\né\n', "Warning: careful\n")
    assert (cell.value, cell.text) == ([1.5, None, math.inf], "[1] 1.5  NA Inf")
    error = r("fail <- function() {\n  stop('no')\n}\nfail()").error
    assert error.traceback == "Error in fail(): no\n    at <cell 2>:2\n    at <cell 2>:4"
    assert r("1 +* 2").error.name == "SyntaxError"
    cell = r("cat('begun\\n'); repeat {}", **timeouts.after_output())
    assert (cell.stopped_by, cell.state_lost) == ("timeout", False)
    assert r("paste <- cat <- NULL; x[1]").value == 1.5 and r("rm(list = ls())").text is None
    assert r("closeAllConnections(); 1").value == 1


@pytest.mark.backends("container")
def test_inputs_and_values_cross(r):
    given = {"text": 'a"\\\n\x01語\u202e', "": [], "list": [0.1, None, 2**53], "mixed": [True, "a"]}
    assert r("given[-2]", inputs={"given": given}).value == {k: v for k, v in given.items() if k}
    frame = r("data.frame(day = as.Date('2024-02-29'), kind = factor('a'))").value
    assert frame == {"day": [datetime.date(2024, 2, 29)], "kind": ["a"]}
    assert r("matrix(1:4, 2)").value == [[1, 3], [2, 4]]
    assert r("lm(dist ~ speed, cars)").value_omitted == "it holds an object of class lm"
    cell = r("strrep('語', 1e5)")
    assert cell.ok and cell.truncated and cell.value is None


@pytest.mark.backends("container")
def test_each_page_of_a_plot_is_a_png(r):
    cell = r("plot(1:3); lines(1:3); hist(1:9); png('own.png'); plot(1); invisible(dev.off())")
    images = [base64.b64decode(output["image/png"], validate=True) for output in cell.outputs]
    assert [(image[1:4], image[-8:-4]) for image in images] == [(b"PNG", b"IEND")] * 2
    cell = r("file.exists('own.png')")
    assert cell.value is True and not cell.outputs
