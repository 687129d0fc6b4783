interface Item {
  sku: string;
  quantity: number;
  price: number;
}

interface Order {
  id: number;
  status: Status;
  items: Item[];
  note?: string;
}

enum Status {
  Open = "open",
  Paid = "paid",
}

type Totals = Record<string, number>;

class Ledger<T extends Order> {
  private readonly orders: T[] = [];

  constructor(public readonly discount: number) {}

  add(order: T): this {
    this.orders.push(order);
    return this;
  }

  totals(status: Status): Totals {
    const totals: Totals = {};
    for (const order of this.orders.filter((each) => each.status === status)) {
      for (const { sku, quantity, price } of order.items) {
        totals[sku] = (totals[sku] ?? 0) + quantity * price;
      }
    }
    return totals;
  }
}

function sum(values: readonly number[]): number {
  return values.reduce((total: number, value: number): number => total + value, 0);
}

const tea = { sku: "tea", quantity: 2, price: 15 } satisfies Item;
const ledger = new Ledger<Order>(3);
ledger.add({ id: 1, status: Status.Paid, items: [tea, { sku: "cup", quantity: 3, price: 5 }] });
ledger.add({ id: 2, status: Status.Open, items: [tea], note: "later" as string });
sum(Object.values(ledger.totals(Status.Paid))) - ledger.discount;
