"""Stands for a script that somebody else wrote. The demo runs it in a room."""

import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("sales.csv")
summary = sales.groupby("region").revenue.agg(["count", "sum", "mean"]).round(2)
summary.to_csv("summary.csv")
print(summary)

summary["sum"].plot.bar(title="Revenue by region", rot=0)
plt.savefig("chart.png")
