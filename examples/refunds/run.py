"""A model answers a question with one program over five tools. Refunds wait for a person.

python run.py ask FOLDER                  the program runs until it needs approval, and is saved
python run.py answer FOLDER [ID ...]      later: approves those calls, and denies the others
"""

import sys
from pathlib import Path

from shop import tools

from sandroom import Cell, Isolate

QUESTION = "Which of this customer's orders came too late? Refund them."
PROGRAM = """
const customer = host.customers.find({ email });
if (customer === null) throw new Error(`No customer has the address ${email}`);
const orders = host.orders.list({ customer });
const arrivals: string[] = await Promise.all(
  orders.map(({ id }) => host.shipping.delivered({ order: id })),
);
const days = (from: string, to: string): number => (Date.parse(to) - Date.parse(from)) / 864e5;
const grace = host.policy.graceDays();
const late = orders.filter((order, index) => days(order.promised, arrivals[index]) > grace);
console.log(`${late.length} of ${orders.length} orders were late.`);
const lines = await Promise.all(
  late.map(({ id, total }) =>
    host.orders.refund({ order: id, amount: total }).then(
      (receipt: string) => `Order ${id}: refunded ${total}, receipt ${receipt}.`,
      (error: Error) => `Order ${id}: ${error.message}`,
    ),
  ),
);
lines.join("\\n")
"""


def model(prompt: str) -> str:
    """Stands in for a model's API, with the program that one might write for this prompt."""
    for tool in ("find", "list", "delivered", "graceDays", "refund"):
        if f"{tool}(" not in prompt:
            raise ValueError(f"The prompt does not declare {tool}.")
    return PROGRAM


def report(isolate: Isolate, cell: Cell, saved: Path) -> None:
    print(cell.stdout, end="")
    if cell.stopped_by == "approval":
        saved.write_bytes(isolate.snapshot())
        for call in cell.pending:
            print("Waiting:", call.id, call.name, call.arguments)
    elif cell.ok:
        print(cell.value)
    else:
        sys.exit(cell.error.traceback if cell.error else f"Stopped by {cell.stopped_by}.")


def ask(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with Isolate(functions=tools(folder)) as isolate:
        prompt = (
            f"{QUESTION}\nWrite one TypeScript program whose last expression is the answer. "
            f"The variable `email` names the customer. You have:\n\n{isolate.describe()}"
        )
        print(prompt)
        inputs = {"email": "ada@example.com"}
        cell = isolate.run(model(prompt), language="typescript", inputs=inputs)
        report(isolate, cell, folder / "cell.snapshot")


def answer(folder: Path, approved: list[str]) -> None:
    saved = folder / "cell.snapshot"
    with Isolate(snapshot=saved.read_bytes(), functions=tools(folder)) as isolate:
        others = [call.id for call in isolate.pending() if call.id not in approved]
        cell = isolate.resume(approve=approved, deny=dict.fromkeys(others, "support said no"))
        report(isolate, cell, saved)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ask", folder]:
            ask(Path(folder))
        case ["answer", folder, *approved]:
            answer(Path(folder), approved)
        case _:
            sys.exit(__doc__)
