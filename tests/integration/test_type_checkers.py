"""The real type checkers accept `describe()`, with right calls and no wrong one."""

import json
import sys

import pytest
from support import must
from support.js import check_types, run_node
from support.shop import BREAKS_OUT, FUNCTIONS, SEARCH

from sandroom import Function, Isolate

pytestmark = pytest.mark.family("isolate")

TYPESCRIPT = """
const receipt: host.Receipt = await host.orders.refund({ order: 7, amount: "1.10" });
const raw: Uint8Array = (await host.orders.refund(7, "broken", { amount: null })).raw;
const count: number = host.orders.list(new Date())[0].type;
host.new({ from: "2024-02-29", filter: { "a-b": 1, up: [[]] } });
const again = (order: host.Order) => host.orders.echo(order).parts[0].customer.fullName.length;
async function wrong() {
  // @ts-expect-error
  host.orders.refund({ order: "7" });
  // @ts-expect-error
  host.orders.refund(7).orderId;
  // @ts-expect-error
  host.new({});
}
"""
PYTHON = """
from datetime import UTC
raw: bytes = host.orders.refund(7, "broken", amount=Decimal(1))["raw"]
count: int = host.orders.list(datetime.now(UTC))[0]["type"]
def wrong(order: OrderInput) -> None:
    born: date | None = host.orders.echo(order)["customer"]["born"]
    host.orders.refund("7")  # type: ignore[arg-type]
    host.orders.refund(7, "early")  # type: ignore[arg-type]
    host.new()  # type: ignore[call-arg]
"""


def test_tsc_accepts_the_typescript_and_the_calls_run():
    with Isolate(functions=FUNCTIONS) as isolate:
        check_types(f"{isolate.describe()}{TYPESCRIPT}export {{}};")
        cell = isolate.run(f"{TYPESCRIPT}[raw.length, count]", language="typescript")
        assert cell.value == [11, 10], cell.error


def test_mypy_accepts_the_python(tmp_path):
    with Isolate(functions=FUNCTIONS) as isolate:
        (tmp_path / "cell.py").write_text(isolate.describe("python") + PYTHON)
    must(sys.executable, "-m", "mypy", "--strict", "--cache-dir=/dev/null", "cell.py", cwd=tmp_path)


def test_the_npm_package_declares_and_takes_inputs_as_python_does():
    async def nothing(*_):
        pass

    node = {
        "properties": {
            "next": {"$ref": "#/$defs/Node"},
            "pair": {"prefixItems": [{}], "type": "array"},
        }
    }
    schemas = {
        "a.search": [SEARCH, {"$ref": "#/$defs/Node", "$defs": {"Node": node}}],
        "a": [
            {
                "type": "array",
                "prefixItems": [{"title": "id", "type": "integer"}, {}],
                "minItems": 1,
            },
            None,
        ],
        "b": [
            None,
            {"allOf": [{"$ref": "#/$defs/Node"}, SEARCH], "$defs": {"Node": {"enum": [1]}}},
        ],
    }
    functions = {
        name: Function(nothing, 3, description=BREAKS_OUT, input_schema=takes, output_schema=gives)
        for name, (takes, gives) in schemas.items()
    }
    inputs = {"text": BREAKS_OUT, "big": 2**70, "raw": b"\xff"}
    code = "[text, `${big}`, raw[0]]"
    printed = run_node(f"""
        import assert from "node:assert/strict";
        import {{ Isolate }} from "sandroom";
        const [description, functions] = [{json.dumps(BREAKS_OUT)}, {{}}];
        for (const [name, [inputSchema, outputSchema]] of Object.entries({json.dumps(schemas)})) {{
          const about = {{ description, inputSchema, outputSchema }};
          functions[name] = {{ function: async () => {{}}, maxCalls: 3, ...about }};
        }}
        const isolate = await Isolate.create({{ functions, seed: 1 }});
        const inputs = {{ text: description, big: 2n ** 70n, raw: Uint8Array.of(255) }};
        const cell = await isolate.run({json.dumps(code)}, {{ inputs }});
        await assert.rejects(isolate.run("1", {{ inputs: {{ "a=1,b": 1 }} }}), /cannot name/);
        console.log(JSON.stringify([isolate.describe(), cell.value, cell.gasUsed]));""")
    with Isolate(functions=functions, seed=1) as isolate:
        cell = isolate.run(code, inputs=inputs)
        assert cell.value == [BREAKS_OUT, str(2**70), 255]
        assert json.loads(printed) == [isolate.describe(), cell.value, cell.gas_used]
