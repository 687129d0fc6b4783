"""The set-ups for the shell examples of the README and the guides."""

from support.shell_examples.runner import SetUps

SET_UPS = SetUps()
NOT_RUN = {}
PAGES_NOT_RUN = {}


@SET_UPS.page("guides/getting-started.md")
def getting_started(script):
    script.write("sales.csv", "total\n10\n33\n")
    script.write("script.py", "import pandas; print(pandas.read_csv('sales.csv').total.sum())")
    script.replace("^sandroom shell", r"echo 'expr 4 \\* 11' | \g<0>")
    script.prints = ["42\n", "43\n", "44"]
